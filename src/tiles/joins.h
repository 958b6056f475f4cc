// Nodes that put others side by side, or inside a border.
#pragma once

#include "tiles/node.h"

namespace aliquot::tiles {

/// The box `window` of `node`, with `fill` wherever that lies outside it.
NodePtr padded(const NodePtr& node, const Box& window, const at::Scalar& fill);
NodePtr concatenate(const std::vector<NodePtr>& nodes, int64_t dim);

/// The same as `padded`, for a `tile` that holds `held`.
at::Tensor pad_tile(const at::Tensor& tile, const Box& held, const Box& window,
                    const at::Scalar& fill);

}  // namespace aliquot::tiles
