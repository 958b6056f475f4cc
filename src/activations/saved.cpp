#include "activations/saved.h"

#include <ATen/SequenceNumber.h>

#include "internals/nodes.h"
#include "internals/storage.h"

namespace aliquot {

bool is_activation(const at::Tensor& tensor) {
  return is_plain(tensor) && !(tensor.is_leaf() && tensor.requires_grad()) && !find_tag(tensor);
}

bool is_own_result(const at::Tensor& tensor) {
  const torch::autograd::Node* node = grad_fn_unsafe(tensor);
  return node != nullptr && node->sequence_nr() + 1 == at::sequence_number::peek();
}

at::Tensor as_autograd_keeps(const at::Tensor& tensor) {
  return tensor.is_leaf() ? tensor : tensor.tensor_data();
}

void check_unchanged(const Stamp& stamp, const at::Tensor& like) {
  TORCH_CHECK(stamp.is_current(),
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation: [",
              like.toString(), " ", like.is_nested() ? c10::IntArrayRef() : like.sizes(),
              "] is at version ", stamp.now(), "; expected version ", stamp.then(),
              " instead. torch.autograd.set_detect_anomaly(True) shows where it was used.");
}

}  // namespace aliquot
