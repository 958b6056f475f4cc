#pragma once

#include <map>

#include "internals/nodes.h"
#include "internals/tensors.h"

namespace aliquot {

/// Joins the stages' autograd graphs. A *root* is a staged tensor that has a history of its own:
/// views follow theirs. All stages number the roots alike, and gradients travel by those numbers.
class Roots {
 public:
  struct Outlet {
    Edge edge;
    at::Device device;
  };
  /// By root: the sum of what has reached it in backward, and the stage that this is for.
  struct Arrival {
    int stage = -1;
    at::Tensor gradient = {};
  };
  using Arrivals = std::map<int, Arrival>;

  int count() const { return static_cast<int>(roots_.size()); }
  /// Gives it the next number, unless it has one.
  int add(const at::Tensor& tensor);
  /// Before an operator makes a view of it, which may outlive it.
  void remember_history(const at::Tensor& tensor);
  /// Makes a tensor of an earlier stage require a gradient.
  void adopt(const at::Tensor& tensor);

  /// Where this rank's stage begins: the histories that roots have now are the earlier stages'.
  /// `owner` gives the stage that has one's true history, from its number and its storage.
  void begin_stage(const std::function<int(int, StorageId)>& owner);
  /// Where it ends: the roots that `stage` owns and that need gradients.
  std::map<int, Outlet> outlets(int stage, const std::function<int(int, StorageId)>& owner);
  /// Turns the graph under `edges` away from the earlier stages' nodes, which must not run here.
  void seal(const std::vector<Edge*>& edges);
  void for_each_alive(const std::function<void(const at::Tensor&)>& visit) const;

  const std::shared_ptr<Arrivals>& arrivals() const { return arrivals_; }
  static bool is_inlet(const Node& node) { return node.name() == kInlet; }

 private:
  static constexpr const char* kInlet = "FromEarlierStage";

  struct Root {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    StorageId storage;
    at::Device device;
    /// Only for a view, whose own views point to its base and do not keep it alive.
    Edge remembered = {};
    Node* inlet = nullptr;
  };

  static Edge history(const Root& root);
  NodePtr make_inlet(int number) const;

  std::vector<Root> roots_;
  std::unordered_map<TensorId, int> numbers_;
  /// From the histories that are not inlets, such as a custom Function's, to their roots.
  std::unordered_map<Edge, int> foreign_;
  uint64_t first_own_node_ = 0;
  std::shared_ptr<Arrivals> arrivals_ = std::make_shared<Arrivals>();
};

}  // namespace aliquot
