#pragma once

#include "base/rank_set.h"
#include "shard/proxy.h"

namespace aliquot {

/// All-gathers the ranks' slices, to the ranks that asked for them; see [Note: hierarchical
/// collectives]. For the worker; all ranks make the same calls.
class AllGatherer {
 public:
  struct Read {
    StateKind state_kind = StateKind::kWeights;
    int unit = 0;
    int64_t begin = 0;
    int64_t end = 0;
    /// Whether the result goes to every rank's unsharded state buffer `to`, and not to a tensor.
    bool to_buffer = false;
    StateKind to = StateKind::kWeights;
    /// For a whole unit of weights to compute with: how often they have changed. Only such a read
    /// is quantized, or uses the host copy (ZeRO++'s secondary shards).
    int64_t version = -1;

    auto fields() { return std::tie(state_kind, unit, begin, end, to_buffer, to, version); }
  };

  explicit AllGatherer(ProxyBuffers& proxy);

  /// `into` is defined on the `readers`.
  void read(const Read& read, const RankSet& readers, const at::Tensor& into);
  /// The worker has changed the weights, so the host copy is out of date.
  void invalidate() { std::ranges::fill(copy_versions_, -1); }
  /// All-gathers in place a flat tensor that has one bucket's elements.
  void fill(int bucket, const at::Tensor& whole);
  /// `tensor` is flat.
  void broadcast(const at::Tensor& tensor, int root);

 private:
  /// One exchange, and a second from the proxies to their local ranks.
  struct Pass {
    at::ScalarType type = at::kByte;
    /// By owner: how many elements it gives, and where they go if this rank reads them.
    std::vector<int64_t> sizes = {};
    std::vector<at::Tensor> targets = {};
    at::Tensor source = {};
    bool compressed = false;
    /// This rank's part of the host copy, if the pass uses that.
    at::Tensor kept = {};
    /// Whether the host copy is current, so that nothing need cross hosts.
    bool landed = false;

    /// What an owner's piece takes in its proxy's buffer.
    int64_t proxied_bytes(int owner) const;
  };
  /// The ranks that read, by host.
  using Readers = std::vector<std::vector<int>>;

  /// Whether the transport's own all-gather and broadcast cross between hosts no more than they
  /// must.
  bool needs_no_proxies() const {
    return !proxy_.store.device().is_cpu() || hosts_.count() == 1 || hosts_.largest() == 1;
  }
  bool compresses(const Read& read) const;
  /// Whether a whole bucket takes one call of the transport's.
  bool is_plain_all_gather(const Read& read, const RankSet& readers) const;
  void gather_bucket(const Read& read, int bucket, const at::Tensor& into);
  void read_in_passes(const Read& read, int bucket, const std::vector<int>& readers,
                      const at::Tensor& into, bool copied);
  /// `parts` are by rank, and each rank fills in the others'.
  void fill_through_proxies(const std::vector<at::Tensor>& parts);
  Pass pass_over(const Read& read, int bucket, Range range) const;
  int64_t landing_bytes(const Pass& pass, int proxy) const;
  bool is_proxied(const Pass& pass, const std::vector<int>& readers) const;
  void spread(const Pass& pass, const std::vector<int>& readers);
  void send_and_land(const Pass& pass, const Readers& readers, const at::Tensor& landing);
  void pass_on(const Pass& pass, const std::vector<int>& readers, const at::Tensor& landing);

  ProxyBuffers& proxy_;
  const Layout& layout_ = proxy_.store.layout();
  const Hosts& hosts_ = proxy_.hosts;
  const int me_ = proxy_.store.rank();
  Buffer host_copy_;
  /// By bucket: its bytes in `host_copy_`.
  std::vector<Range> copy_places_;
  /// By unit: the version of the weights that `host_copy_` has.
  std::vector<int64_t> copy_versions_;
};

}  // namespace aliquot
