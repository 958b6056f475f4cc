#include "pipeline/base_tensors.h"

#include "pipeline/program_call.h"

namespace aliquot {

int BaseTensors::add(const at::Tensor& tensor) {
  const auto [entry, fresh] = numbers_.try_emplace(tensor_id(tensor), count());
  if (fresh) {
    bases_.push_back({decltype(Base::tensor)(tensor.getIntrusivePtr()),
                      storage_of(tensor).getWeakStorageImpl(), tensor.device()});
  }
  return entry->second;
}

void BaseTensors::remember_history(const at::Tensor& tensor) {
  if (!tensor.is_view() || !tensor.requires_grad()) return;
  const auto found = numbers_.find(tensor_id(tensor));
  if (found != numbers_.end()) bases_[found->second].remembered = history(bases_[found->second]);
}

Edge BaseTensors::history(const Base& base) {
  const auto alive = base.tensor.lock();
  if (!alive) return base.remembered;
  const at::Tensor tensor(alive);
  return tensor.requires_grad() ? gradient_edge(tensor) : Edge();
}

NodePtr BaseTensors::make_inlet(int number) const {
  return make_node(kInlet, {}, [number, arrivals = arrivals_](TensorList gradients) {
    if (!gradients[0].defined()) return TensorList();
    const auto found = arrivals->find(number);
    if (found == arrivals->end()) {
      refuse_to_split("a gradient has reached a tensor that its stage no longer has");
    }
    at::Tensor& sum = found->second.gradient;
    const at::Tensor dense = gradients[0].is_sparse() ? gradients[0].to_dense() : gradients[0];
    sum = sum.defined() ? sum + dense : dense;
    return TensorList();
  });
}

void BaseTensors::adopt(const at::Tensor& tensor) {
  const int number = add(tensor);
  const NodePtr inlet = make_inlet(number);
  give_history(tensor, inlet);
  bases_[number].inlet = inlet.get();
}

void BaseTensors::begin_stage(const Owner& owner) {
  first_own_node_ = at::sequence_number::peek();
  for (int number = 0; number < count(); ++number) {
    const Edge edge = history(bases_[number]);
    // A leaf that the program made is one on every stage, and needs nothing sent.
    if (!edge.is_valid() || is_accumulator(edge.function.get())) continue;
    (*arrivals_)[number].stage = owner(number, bases_[number].storage);
    if (edge.function.get() != bases_[number].inlet || !is_inlet(*edge.function)) {
      earlier_edges_.emplace(edge, number);
    }
    // The stage that made the tensor has the same hooks, and runs them.
    edge.function->tensor_pre_hooks().clear();
    if (!is_inlet(*edge.function)) continue;
    edge.function->pre_hooks().clear();
    edge.function->post_hooks().clear();
  }
}

std::map<int, BaseTensors::Outlet> BaseTensors::outlets(int stage, const Owner& owner) {
  std::map<int, Outlet> found;
  for (int number = 0; number < count(); ++number) {
    Edge edge = history(bases_[number]);
    if (!edge.is_valid() || owner(number, bases_[number].storage) != stage) continue;
    found.emplace(number, Outlet{std::move(edge), bases_[number].device});
  }
  return found;
}

void BaseTensors::seal(const std::vector<Edge*>& edges) {
  if (arrivals_->empty()) return;
  std::unordered_map<int, NodePtr> inlets;
  std::unordered_set<Node*> seen;
  for (std::vector<Edge*> todo = edges; !todo.empty();) {
    Edge& edge = *todo.back();
    todo.pop_back();
    if (edge.is_valid() && edge.function->sequence_nr() < first_own_node_ &&
        !edge.function->tensor_pre_hooks().empty()) {
      refuse_to_split(
          "a tensor that crosses a cut has a gradient hook that would see only one stage's "
          "share; put the hook on a clone(), straight after making that");
    }
    if (const auto found = earlier_edges_.find(edge); found != earlier_edges_.end()) {
      NodePtr& inlet = inlets[found->second];
      if (!inlet) {
        inlet = make_inlet(found->second);
        const auto& like = edge.function->input_metadata(edge.input_nr);
        inlet->add_input_metadata(like.options(), like.shape_as_dim_vector(), false, false,
                                  like.grad_dtype());
      }
      edge = {inlet, 0};
    } else if (edge.is_valid() && seen.insert(edge.function.get()).second) {
      for (Edge& next : edge.function->next_edges()) todo.push_back(&next);
    }
  }
}

void BaseTensors::for_each_alive(const std::function<void(const at::Tensor&)>& visit) const {
  for (const Base& base : bases_) {
    if (const auto alive = base.tensor.lock()) visit(at::Tensor(alive));
  }
}

}  // namespace aliquot
