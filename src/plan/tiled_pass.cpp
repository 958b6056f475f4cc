#include "plan/tiled_pass.h"

#include <list>
#include <unordered_set>

#include "tiles/storing.h"
#include "tiles/workspace.h"

namespace aliquot {
namespace {

class PassTiler {
 public:
  PassTiler(const ModelTrace& model, TiledPass& pass, const Hardware& hardware)
      : model_(model),
        pass_(pass),
        on_cpu_(hardware.device.is_cpu()),
        has_tier_(hardware.has_tier_for_activations()) {}

  void run() {
    const int calls = static_cast<int>(model_.calls.size());
    std::vector<int> last_use = c10::fmap(
        values_, [&](const Trace::Value& each) { return std::min(each.freed, calls) - 1; });
    for (int call = 0; call < calls; ++call) {
      const Trace::Operator& traced = model_.trace.operators[call];
      for (const auto* used : {&traced.reads, &traced.makes}) {
        for (const int value : *used) last_use[value] = std::max(last_use[value], call);
      }
    }
    std::vector<std::vector<int>> ending(calls);
    for (int value = 0; value < std::ssize(values_); ++value)
      ending[std::max(last_use[value], 0)].push_back(value);

    pass_.stored_at.fill(std::vector<int64_t>(model_.forward_calls));
    for (int call = 0; call < calls; ++call) {
      add(call);
      int64_t& most =
          pass_.stored_at.at(call < model_.forward_calls ? 0 : 1)[model_.calls[call].origin];
      most = std::max(most, stored_);
      for (const int value : ending[call]) nodes_[value] = nullptr;
    }
  }

 private:
  using enum TiledPass::Event::Kind;

  /// As in tiles/node.h. One that is neither lazy nor stored is an ordinary tensor.
  struct Node {
    int value = 0;
    bool lazy = false;
    bool is_product = false;
    bool was_read = false;
    double seconds = 0;
    std::vector<std::shared_ptr<Node>> inputs = {};
    /// Counts it while it is stored.
    std::shared_ptr<void> stored = nullptr;
  };
  using NodePtr = std::shared_ptr<Node>;
  using Nodes = std::vector<NodePtr>;

  /// What it takes to read some nodes.
  struct Upstream {
    int lazy_nodes = 0;
    bool has_product = false;
    double seconds = 0;
    int64_t bytes = 0;
    std::vector<int> stored = {};
  };

  int64_t bytes_of(int value) const { return values_[value].bytes; }

  Upstream upstream_of(const Nodes& nodes) const {
    Upstream found;
    std::unordered_set<const Node*> seen;
    for (Nodes left = nodes; !left.empty();) {
      const NodePtr node = std::move(left.back());
      left.pop_back();
      if (!seen.insert(node.get()).second) continue;
      if (node->stored.use_count() > 0) found.stored.push_back(node->value);
      found.bytes += node->lazy ? 0 : bytes_of(node->value);
      if (!node->lazy) continue;
      ++found.lazy_nodes;
      found.has_product = found.has_product || node->is_product;
      found.seconds += node->seconds;
      left.insert(left.end(), node->inputs.begin(), node->inputs.end());
    }
    return found;
  }

  void sweep(const Nodes& nodes, int64_t written = 0) {
    const Upstream upstream = upstream_of(nodes);
    seconds_ += upstream.seconds;
    int64_t swept = written;
    for (const int value : upstream.stored) swept += bytes_of(value);
    for (const int value : upstream.stored)
      pass_.events.push_back({kRead, value, bytes_of(value), swept});
  }

  void store(const NodePtr& node) {
    if (!node->lazy) return;
    const int value = node->value;
    sweep({node}, bytes_of(value));
    pass_.events.push_back({kWrite, value, bytes_of(value)});
    pass_.stored_bytes = std::max(pass_.stored_bytes, stored_ += bytes_of(value));
    node->stored = std::shared_ptr<void>(nullptr, [this, value](void*) {
      pass_.events.push_back({kFree, value, bytes_of(value)});
      stored_ -= bytes_of(value);
    });
    node->lazy = false;
    node->inputs.clear();
  }

  NodePtr operand(int value) {
    NodePtr node = nodes_[value];
    if (!node) return std::make_shared<Node>(Node{value});
    const Upstream upstream = upstream_of({node});
    const double reads = static_cast<double>(upstream.bytes) / static_cast<double>(bytes_of(value));
    if (tiles::stores_operand(upstream.lazy_nodes, reads, std::exchange(node->was_read, true)))
      store(node);
    return node;
  }

  bool may_be_tiled(int value) const {
    const int previous = values_[value].previous;
    return bytes_of(value) > pass_.tile_bytes && model_.gradient_of[value] < 0 &&
           (previous < 0 || nodes_[previous]);
  }

  void settle_product(int call, const NodePtr& node, double flops) {
    const Trace::Operator& traced = model_.trace.operators[call];
    // A convolution's gradient is a product of the weight and of its first operand alone.
    if (traced.name == "aten::convolution_backward") node->inputs.resize(1);
    node->is_product = true;
    int64_t largest = 1;
    for (const NodePtr& input : node->inputs) largest = std::max(largest, bytes_of(input->value));
    for (const int parameter : traced.parameters) {
      const ParameterSpec& spec = model_.blueprint.specs[parameter];
      const size_t each = c10::elementSize(static_cast<at::ScalarType>(spec.type));
      largest = std::max(largest, spec.numel() * static_cast<int64_t>(each));
    }
    const auto bytes = static_cast<double>(bytes_of(node->value));
    if (tiles::stores_product(bytes / static_cast<double>(largest), flops / bytes, has_tier_,
                              on_cpu_))
      return store(node);
    for (const NodePtr& input : node->inputs) {
      const Upstream upstream = upstream_of({input});
      if (tiles::stores_factor(upstream.lazy_nodes, upstream.has_product)) store(input);
    }
  }

  void add(int call) {
    const Trace::Operator& traced = model_.trace.operators[call];
    const ModelTrace::Call& known = model_.calls[call];
    const TilingRule rule = known.tiling;
    const bool whole = rule == TilingRule::kNone;
    const auto is_tiled = [&](int value) { return nodes_[value] != nullptr; };
    const auto is_large = [&](int value) { return bytes_of(value) > pass_.tile_bytes; };
    if (rule == TilingRule::kMetadata) {
      for (const int value : traced.makes) {
        if (!traced.reads.empty() && is_tiled(traced.reads.front()))
          make_tiled(value, nodes_[traced.reads.front()]);
      }
      return;
    }
    if (whole && known.operand_bytes > pass_.tile_bytes)
      pass_.undivided =
          std::max(pass_.undivided, {known.operand_bytes + known.scratch_bytes, call});
    if (std::ranges::none_of(traced.reads, is_tiled) &&
        (whole || (std::ranges::none_of(traced.makes, is_large) &&
                   known.scratch_bytes <= pass_.tile_bytes))) {
      return;
    }

    seconds_ = 0;
    const Nodes inputs = c10::fmap(traced.reads, [&](int value) { return operand(value); });
    if (rule == TilingRule::kAttention) std::ranges::for_each(inputs, [&](auto& in) { store(in); });
    std::vector<int> tiled;
    std::ranges::copy_if(traced.makes, std::back_inserter(tiled),
                         [&](int value) { return may_be_tiled(value); });
    // A small result, such as a norm's statistics or a weight's gradient, is computed at once.
    const bool eager = tiled.empty() || tiled.size() < traced.makes.size();
    const double share = 1.0 / static_cast<double>(tiled.size() + (eager ? 1 : 0));
    if (eager) {
      sweep(inputs);
      seconds_ += share * traced.seconds;
    }
    for (const int value : tiled) {
      const auto node = std::make_shared<Node>(
          Node{.value = value, .lazy = true, .seconds = share * traced.seconds, .inputs = inputs});
      make_tiled(value, node);
      if (rule == TilingRule::kMatmul || rule == TilingRule::kConvolution)
        settle_product(call, node, share * known.flops);
      if (whole || rule == TilingRule::kAttention) store(node);
    }

    ModelTrace& ordinary = pass_.model;
    for (const int value : traced.makes) ordinary.trace.values[value].droppable = false;
    ordinary.trace.operators[call].seconds = seconds_;
    ordinary.calls[call].scratch_bytes = whole ? known.operand_bytes + known.scratch_bytes : 0;
    pass_.divided_operators += whole ? 0 : 1;
  }

  void make_tiled(int value, NodePtr node) {
    nodes_[value] = std::move(node);
    pass_.model.trace.values[value].bytes = 0;
  }

  const ModelTrace& model_;
  const std::vector<Trace::Value>& values_ = model_.trace.values;
  TiledPass& pass_;
  const bool on_cpu_;
  const bool has_tier_;
  int64_t stored_ = 0;
  /// Of the call that is being added.
  double seconds_ = 0;
  /// By value: null unless it is tiled, and still to be used.
  Nodes nodes_ = Nodes(values_.size());
};

}  // namespace

int64_t TiledPass::traffic(int64_t cached) const {
  struct Held {
    int tensor = 0;
    int64_t bytes = 0;
    /// The part of `bytes` that the tier does not have yet.
    int64_t unwritten = 0;
  };
  // From the least recently used.
  std::list<Held> queue;
  int64_t held = 0;
  int64_t moved = 0;
  for (const auto& [kind, tensor, bytes, swept] : events) {
    Held own{tensor};
    if (const auto found = std::ranges::find(queue, tensor, &Held::tensor); found != queue.end()) {
      own = *found;
      queue.erase(found);
    }
    held -= own.bytes;
    if (kind == Event::Kind::kFree) continue;
    // A sweep that is larger than the cache evicts the ends of its tensors before it gets there.
    if (kind == Event::Kind::kRead)
      moved += swept > cached ? bytes + std::exchange(own.unwritten, 0) : bytes - own.bytes;
    queue.push_back({tensor, bytes, kind == Event::Kind::kWrite ? bytes : own.unwritten});
    for (held += bytes; held > cached;) {
      Held& oldest = queue.front();
      const int64_t evicted = std::min(oldest.bytes, held - cached);
      const int64_t written = std::min(oldest.unwritten, evicted);
      moved += written;
      oldest.unwritten -= written;
      held -= evicted;
      if ((oldest.bytes -= evicted) == 0) queue.pop_front();
    }
  }
  return moved;
}

int64_t least_workspace(int64_t tile_bytes) {
  return (tiles::Workspace::kReservedTiles + tiles::Workspace::kCachedTiles) * tile_bytes;
}

TiledPass tile_pass(const ModelTrace& model, int64_t tile_bytes, const Hardware& hardware) {
  TiledPass pass{model, tile_bytes};
  PassTiler(model, pass, hardware).run();
  return pass;
}

}  // namespace aliquot
