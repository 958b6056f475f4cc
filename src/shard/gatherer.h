#pragma once

#include "shard/relay.h"

namespace aliquot {

/// Brings the ranks' slices to those that read them. For the worker; all ranks make the same calls.
class Gatherer {
 public:
  struct Read {
    Plane plane = Plane::kWeights;
    int unit = 0;
    int64_t begin = 0;
    int64_t end = 0;
    /// Whether every rank puts it in its whole plane `to`, and not in a tensor.
    bool to_plane = false;
    Plane to = Plane::kWeights;
    /// For a whole unit of weights to compute with: how often they have changed. Only such a read
    /// is compressed, or uses the hosts' copies.
    int64_t version = -1;

    auto fields() { return std::tie(plane, unit, begin, end, to_plane, to, version); }
  };

  explicit Gatherer(Relay& relay);

  /// Of this rank's part of its host's copy.
  int64_t bytes() const { return host_copy_.tensor.defined() ? host_copy_.tensor.numel() : 0; }

  /// `readers` are in order.
  void read(const Read& read, const std::vector<int>& readers, const at::Tensor& into);
  void broadcast(int root, const at::Tensor& bytes);
  /// Each rank has its own short row of `rows`, and gets the others.
  void fill_rows(const at::Tensor& rows);

 private:
  /// One exchange, and a second within the hosts.
  struct Pass {
    at::ScalarType type = at::kByte;
    /// By owner: how many elements it gives, and where they go if this rank reads them.
    std::vector<int64_t> sizes;
    std::vector<at::Tensor> targets;
    at::Tensor source = {};
    bool compressed = false;
    /// Where this rank keeps what it relays, if all hosts do; and whether that is there already.
    at::Tensor kept = {};
    bool landed = false;

    /// What an owner's piece takes at a relay.
    int64_t relayed_bytes(int owner) const;
  };
  /// By host.
  using Readers = std::vector<std::vector<int>>;

  Pass pass_over(const Read& read, int bucket, Range range) const;
  int64_t landing_bytes(const Pass& pass, int relay) const;
  bool is_relayed(const Pass& pass, const std::vector<int>& readers) const;
  void spread(const Pass& pass, const std::vector<int>& readers);
  void send_and_land(const Pass& pass, const Readers& readers, const at::Tensor& landing);
  void pass_on(const Pass& pass, const std::vector<int>& readers, const at::Tensor& landing);

  Relay& relay_;
  const Layout& layout_;
  const Hosts& hosts_;
  const int me_;
  Buffer host_copy_;
  /// By bucket: its bytes in that. By unit: the version that it has.
  std::vector<Range> copy_places_;
  std::vector<int64_t> copy_versions_;
};

}  // namespace aliquot
