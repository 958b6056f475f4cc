#pragma once

#include <map>

#include "shard/relay.h"

namespace aliquot {

/// Brings the ranks' gradients to their owners; those of another host as one sum, which is rounded
/// to the gradients' own type. For the worker; all ranks make the same calls.
class Scatterer {
 public:
  /// The gradients of one bucket.
  struct Round {
    int bucket = 0;
    /// By rank: the spans that it has, in order, and the factor that they need.
    std::vector<std::vector<int>> spans = {};
    std::vector<double> factors = {};
    /// This rank's, one for each of its spans.
    std::vector<at::Tensor> own = {};
    /// Some were sparse, and their zeros have signs that must arrive.
    bool sparse = false;
    /// What a gradient of 1 is in these numbers.
    double scale = 1;
  };
  /// By span, in a fixed order. Valid until the wire's next exchange.
  using Addends = std::map<int, std::vector<Addend>>;

  explicit Scatterer(Relay& relay);

  /// Of the residuals.
  int64_t bytes() const;

  /// Gives the terms of this rank's piece of every span that any rank has.
  Addends scatter(const Round& round);

 private:
  bool compresses(const Round& round) const;
  bool sums_first(const Round& round, int host) const;
  std::vector<int> spans_on(const Round& round, int host) const;
  int64_t count(const std::vector<int>& spans, int owner) const;
  void send_pieces(const Round& round, int owner, std::vector<at::Tensor>& to) const;
  void add_pieces(const Round& round, int rank, int owner, const at::Tensor& received,
                  int64_t& used, Addends& addends) const;
  /// Puts this host's sums for the ranks that this one relays into `onward`.
  void sum_within_host(const Round& round, Transfer& onward);
  at::Tensor residual(int bucket, int owner, Range piece) const;

  Relay& relay_;
  const Layout& layout_;
  const Hosts& hosts_;
  const int me_;
  const std::vector<int> relayed_;
  /// Error feedback: what 8 bits have left out of the sums that this rank sent. By bucket, its
  /// place.
  Buffer residuals_;
  std::vector<int64_t> residual_places_;
};

}  // namespace aliquot
