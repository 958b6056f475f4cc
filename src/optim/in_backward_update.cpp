#include "optim/in_backward_update.h"

namespace aliquot {

std::shared_ptr<InBackwardUpdate> InBackwardUpdate::create(
    Shards& shards, std::shared_ptr<FusedOptimizer> optimizer) {
  auto early = std::make_shared<InBackwardUpdate>();
  early->group_of_.assign(shards.layout().parameters().size(), -1);
  shards.reducer().apply_in_backward(
      [early, optimizer = std::move(optimizer), &layout = shards.layout()](
          int span, const Values& gradients, double factor) {
        const int group = early->group_of_[layout.spans()[span].parameter];
        optimizer->step_span(early->groups_.at(group), span, gradients, factor);
      });
  return early;
}

void InBackwardUpdate::set_groups(std::vector<ParameterGroup> groups) {
  groups_ = std::move(groups);
  std::ranges::fill(group_of_, -1);
  for (int group = 0; group < std::ssize(groups_); ++group) {
    for (const int parameter : groups_[group].parameters) group_of_[parameter] = group;
  }
}

}  // namespace aliquot
