#pragma once

#include <map>

#include "internals/nodes.h"
#include "internals/tensors.h"

namespace aliquot {

/// Joins the stages' autograd graphs. A *base* is a staged tensor with an autograd history of its
/// own, which its views follow. All stages number the bases alike, and gradients are sent by those
/// numbers. An *inlet* is a node that collects a gradient for an earlier stage, and an *outlet* is
/// the edge at which that stage's backward pass then starts.
class BaseTensors {
 public:
  struct Outlet {
    Edge edge;
    at::Device device;
  };
  /// The gradient that backward has accumulated for one base, and the stage to send it to.
  struct Arrival {
    int stage = -1;
    at::Tensor gradient = {};
  };
  using Arrivals = std::map<int, Arrival>;
  /// Maps a base's number and storage to the stage that has its true history.
  using Owner = std::function<int(int, const WeakStorage&)>;

  int count() const { return static_cast<int>(bases_.size()); }
  /// Gives the number of `tensor`, which is the next one if it had none.
  int add(const at::Tensor& tensor);
  /// Call before an operator makes a view of `tensor`, as the view may outlive it.
  void remember_history(const at::Tensor& tensor);
  /// Makes a placeholder require a gradient, by giving it an inlet.
  void adopt(const at::Tensor& tensor);

  /// Call where this rank's stage begins: the bases' histories are then the earlier stages'.
  void begin_stage(const Owner& owner);
  /// Call where `stage` ends. Gives, by number, the bases that it owns and that need gradients.
  std::map<int, Outlet> outlets(int stage, const Owner& owner);
  /// Redirects to inlets the edges under `edges` to earlier stages' nodes, which must not run here.
  void seal(const std::vector<Edge*>& edges);
  void for_each_alive(const std::function<void(const at::Tensor&)>& visit) const;

  const std::shared_ptr<Arrivals>& arrivals() const { return arrivals_; }
  static bool is_inlet(const Node& node) { return node.name() == kInlet; }

 private:
  static constexpr const char* kInlet = "FromEarlierStage";

  struct Base {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    WeakStorage storage;
    at::Device device;
    /// The last known history of a base that is itself a view, which its views do not keep alive.
    Edge remembered = {};
    Node* inlet = nullptr;
  };

  static Edge history(const Base& base);
  NodePtr make_inlet(int number) const;

  std::vector<Base> bases_;
  std::unordered_map<TensorId, int> numbers_;
  /// The bases of the earlier stages' edges that are not inlets, such as a custom Function's.
  std::unordered_map<Edge, int> earlier_edges_;
  uint64_t first_own_node_ = 0;
  std::shared_ptr<Arrivals> arrivals_ = std::make_shared<Arrivals>();
};

}  // namespace aliquot
