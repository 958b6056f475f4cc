// How each family of operators is divided. dispatch/operators.cpp lists a family's members.
//
// A rule runs below autograd, in a Session, so backward passes use the same rules as any other
// code. A `_demand` function runs before that, on any call, and may only look at shapes.
#pragma once

#include <c10/util/FunctionRef.h>

#include "dispatch/operators.h"
#include "tiles/rule_call.h"

namespace aliquot::tiles {

struct Rule {
  /// Null if the family has no rule.
  Results (*divide)(const RuleCall&) = nullptr;
  Demand (*demand)(const RuleCall&) = nullptr;
};
Rule rule_for(TilingRule family);

/// Runs an operator that could not be divided, on whole copies of its tiled operands. Throws,
/// naming it, if those do not fit.
torch::jit::Stack run_whole(const RuleCall& call);
/// Calls `run`, which runs `call` undivided. If memory runs out, the error names the operator, and
/// a budget that has room for it. Needs no Session.
void run_or_refuse(Workspace& workspace, const RuleCall& call, c10::function_ref<void()> run);

/// The result of a matmul or a convolution of `inputs`, which `make` builds. It is stored unless it
/// is much larger than they are, as logits are, or quicker to compute again than to keep.
NodePtr product(std::vector<NodePtr> inputs,
                const std::function<NodePtr(const std::vector<NodePtr>&)>& make);

// pointwise.cpp
Results pointwise(const RuleCall& call);
Results pointwise_loss(const RuleCall& call);
Results equal(const RuleCall& call);
Results triangle(const RuleCall& call);
Demand broadcast_demand(const RuleCall& call);

// copies.cpp
Results allocation(const RuleCall& call);
Results fill(const RuleCall& call);
Results copy(const RuleCall& call);
Results cat(const RuleCall& call);
Demand allocation_demand(const RuleCall& call);
Demand cat_demand(const RuleCall& call);

// rearranging.cpp
Results rearranging(const RuleCall& call);

// long_rows.cpp
Results along_long_row(const RuleCall& call);

// random.cpp
Results random_fill(const RuleCall& call);
Results dropout(const RuleCall& call);

// along_dim.cpp
Results along_dim(const RuleCall& call);
Results softmax(const RuleCall& call);

// reductions.cpp
Results reduction(const RuleCall& call);

// nll_loss.cpp
Results nll_loss(const RuleCall& call);

// indexing.cpp
Results embedding(const RuleCall& call);
Results indexing(const RuleCall& call);
Demand embedding_demand(const RuleCall& call);

// matmul.cpp
Results matmul(const RuleCall& call);
Results grouped_matmul(const RuleCall& call);
Demand grouped_matmul_demand(const RuleCall& call);
Demand matmul_demand(const RuleCall& call);

// convolution.cpp
Results convolution(const RuleCall& call);
Demand convolution_demand(const RuleCall& call);

// max_pool.cpp
Results max_pool(const RuleCall& call);

// resampling.cpp
Results resampling(const RuleCall& call);
Demand resampling_demand(const RuleCall& call);

// norms.cpp
Results batch_norm(const RuleCall& call);
Results group_norm(const RuleCall& call);
Results layer_norm(const RuleCall& call);

// attention.cpp
Results attention(const RuleCall& call);

}  // namespace aliquot::tiles
