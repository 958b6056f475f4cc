// A split parameter, as the program sees it: hollow, with the whole shape, and tagged.
#pragma once

#include "params/binding.h"
#include "tensor/scattered.h"

namespace aliquot {

/// While the result lives, `team` computes with the weights of `binding`.
std::shared_ptr<void> enrol(const Binding& binding, std::shared_ptr<Team> team);
/// Null if it has none.
std::shared_ptr<Team> team_of(const Binding& binding);

struct SplitWeight {
  std::shared_ptr<Binding> binding;
  int parameter = 0;
  /// Its part has a gradient only if the view that it was found by has.
  Scattered scattered;

  /// Nothing unless `view` lies in a split parameter of this rank's.
  static std::optional<SplitWeight> find(const at::Tensor& view);

  /// Whether a gradient may go straight to the part, as nothing on its way to the parameter would
  /// look at it.
  bool can_bypass(const at::Tensor& view) const;
  /// Collective. A copy of `view` that has data, and takes gradients where they belong.
  at::Tensor gather(const at::Tensor& view) const;
  /// After the part has been written.
  void note_write() const;
};

/// Collective. Runs a call, some of whose arguments are split weights, on whole copies of them.
/// This rank's parts of what it writes are kept.
void run_with_whole_weights(Call& call);

}  // namespace aliquot
