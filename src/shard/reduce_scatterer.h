#pragma once

#include <map>

#include "base/rank_set.h"
#include "shard/proxy.h"

namespace aliquot {

/// The transfers of a reduce-scatter. Between CPUs, each rank's gradients go to their owners, who
/// add them; another host's come as one sum, rounded to the gradients' dtype (see [Note:
/// hierarchical collectives]). Accelerators use their back end's own reduce-scatter, in fp32 at
/// least. For the worker; all ranks make the same calls.
class ReduceScatterer {
 public:
  /// The gradients of one bucket.
  struct Round {
    int bucket = 0;
    /// By span: the ranks that have a gradient for it.
    std::map<int, RankSet> holders = {};
    /// The factors that the ranks' gradients need.
    std::vector<RankValue<double>> factors = {};
    /// This rank's gradients, one for each of its spans.
    std::vector<at::Tensor> own = {};
    /// Some gradients were sparse. Their zeros' signs must arrive, so they are not quantized.
    bool sparse = false;
    /// What a gradient of 1 is in these elements.
    double scale = 1;

    /// In order.
    std::vector<int> spans_of(int rank) const;
    double factor_of(int rank) const;
  };
  /// By span, in a fixed order. Valid until the transport's next exchange.
  using Addends = std::map<int, std::vector<Addend>>;

  explicit ReduceScatterer(ProxyBuffers& proxy);

  void clear_residuals(int parameter);

  /// Gives the terms of this rank's piece of every span that any rank has.
  Addends scatter(const Round& round);

 private:
  Addends reduce_natively(const Round& round);
  Addends exchange_terms(const Round& round);
  bool compresses(const Round& round) const;
  bool has_proxies(const Round& round) const;
  bool stays_at_home(const Round& round) const;
  bool sums_first(const Round& round, int host) const;
  std::vector<int> spans_on(const Round& round, int host) const;
  int64_t count(const std::vector<int>& spans, int owner) const;
  void send_pieces(const Round& round, int owner, std::vector<at::Tensor>& to) const;
  void add_pieces(const Round& round, int rank, int owner, Slicer& received,
                  Addends& addends) const;
  /// Puts this host's sums into `onward`, for the owners whose proxy this rank is.
  void sum_within_host(const Round& round, Transfer& onward);
  at::Tensor residual(int bucket, int owner, Range piece) const;

  ProxyBuffers& proxy_;
  const Layout& layout_ = proxy_.store.layout();
  const Hosts& hosts_ = proxy_.hosts;
  const int me_ = proxy_.store.rank();
  const std::vector<int> proxied_ = hosts_.proxied_by(me_);
  /// Error feedback: what quantization has left out of the sums that this rank sent.
  Buffer residuals_;
  /// By bucket: where its elements start in `residuals_`.
  std::vector<int64_t> residual_places_;
};

}  // namespace aliquot
