// One model's ranks: the whole job, and this rank's groups along the data and tensor axes.
#pragma once

#include "base/grid.h"
#include "comm/courier.h"

namespace aliquot {

/// Collectives among the tensor-parallel ranks, for the thread that is running the model. They wait
/// for their result. `call` names the place: ranks that are at different ones, or whose tensors do
/// not fit together, get an error. Tensors are on the model's device, and autograd sees nothing.
class TensorGroup {
 public:
  virtual ~TensorGroup() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// A new tensor with the same bits on every rank: summed in rank order, and in fp32 at least.
  virtual at::Tensor all_reduce(const at::Tensor& tensor, const std::string& call) = 0;
  /// Each rank's tensor, contiguous. They may differ in size.
  virtual std::vector<at::Tensor> all_gather(const at::Tensor& tensor, const std::string& call) = 0;
  virtual std::vector<std::string> all_gather(const std::string& text, const std::string& call) = 0;
};

class Mesh {
 public:
  const Grid& grid() const { return grid_; }
  Grid::Place place() const { return grid_.place(world_.rank()); }

  const Channel& world() const { return world_; }
  /// The ranks of `Grid::data_group`. It is `world` where there is no other axis.
  const Channel& data() const { return data_; }
  TensorGroup& tensor() const { return *tensor_; }
  Courier& courier() const { return *courier_; }

  /// Collective over the whole job. Gives every rank's `value`.
  template <class T = bool>
  std::vector<T> meet(const std::string& call, const T& value = {}) const {
    return world_.meet(call, value);
  }

 private:
  Grid grid_;
  Channel world_;
  Channel data_;
  std::shared_ptr<TensorGroup> tensor_;
  std::shared_ptr<Courier> courier_;
};

}  // namespace aliquot
