#include "comm/axis.h"

#include <ATen/ops/empty.h>

namespace aliquot {
namespace {

at::Tensor dense_data(const at::Tensor& tensor) {
  return tensor.variable_data().resolve_conj().resolve_neg().contiguous();
}

std::string describe_tensor(const TensorHeader& header) {
  return concat(header.type, at::IntArrayRef(header.sizes));
}

Launcher::Collective summing(const at::Tensor& total, const at::Tensor& own,
                             const std::string& call) {
  return {call, "sums " + describe_tensor(header_of(own)), [=](Transport& transport) {
            if (own.numel() > 0) transport.all_reduce(total.view({-1}), own.view({-1}));
          }};
}

}  // namespace

at::Tensor Axis::all_reduce(const at::Tensor& tensor, const std::string& call) const {
  const AsOnNewThread plain;
  at::Tensor total = at::empty(tensor.sizes(), tensor.options());
  launcher_->launch(summing(total, dense_data(tensor), call));
  return total;
}

at::Tensor Axis::start_all_reduce(const at::Tensor& tensor, const std::string& call,
                                  Await& end) const {
  const AsOnNewThread plain;
  const at::Tensor own = dense_data(tensor);
  at::Tensor total = at::empty(own.sizes(), own.options());
  end = launcher_->start(summing(total, own, call), {total, own});
  return total;
}

std::vector<at::Tensor> Axis::all_gather(const at::Tensor& tensor,
                                         const std::vector<std::vector<int64_t>>& shapes,
                                         const std::string& call) const {
  const auto header = [&](auto& shape) { return TensorHeader{tensor.scalar_type(), shape}; };
  return gather(tensor, transformed(shapes, header), call);
}

std::vector<at::Tensor> Axis::all_gather(const at::Tensor& tensor, const std::string& call) const {
  const Communicator alone{group, model, timeout};
  return gather(tensor, alone.all_gather_object(call, header_of(tensor)), call);
}

std::vector<at::Tensor> Axis::gather(const at::Tensor& tensor,
                                     const std::vector<TensorHeader>& headers,
                                     const std::string& call) const {
  const AsOnNewThread plain;
  const at::Tensor own = dense_data(tensor);
  TORCH_INTERNAL_ASSERT(header_of(own) == headers[rank()]);
  if (std::ranges::count(headers, headers[0]) == size() && own.numel() > 0) {
    std::vector<int64_t> sizes = own.sizes().vec();
    sizes.insert(sizes.begin(), size());
    const at::Tensor all = TensorHeader{own.scalar_type(), sizes}.allocate(own.device());
    launcher_->launch({call, "gathers " + describe_tensor(headers[0]), [=](Transport& transport) {
                         transport.all_gather(flat_bytes(all), flat_bytes(own));
                       }});
    return all.unbind();
  }
  std::vector<at::Tensor> parts = transformed(headers, [&](const TensorHeader& header) {
    return &header == &headers[rank()] ? own : header.allocate(own.device());
  });
  launcher_->launch(
      {call, "gathers " + join_words(transformed(headers, describe_tensor), "and"),
       [=](Transport& transport) { transport.all_gather_uneven(transformed(parts, flat_bytes)); }});
  return parts;
}

at::Tensor Axis::broadcast(const at::Tensor& tensor, int root, const std::string& call) const {
  const AsOnNewThread plain;
  const TensorHeader header = header_of(tensor);
  at::Tensor value = rank() == root ? dense_data(tensor) : header.allocate(tensor.device());
  launcher_->launch({call, concat("takes rank ", job_ranks()[root], "'s ", describe_tensor(header)),
                     [=](Transport& transport) {
                       if (value.numel() > 0) transport.broadcast(flat_bytes(value), root);
                     }});
  return value;
}

Await Axis::start_all_to_all(const AllToAll& parts, const std::string& call,
                             const std::string& description) const {
  const AsOnNewThread plain;
  std::vector<at::Tensor> tensors = parts.send;
  tensors.insert(tensors.end(), parts.receive.begin(), parts.receive.end());
  return launcher_->start(
      {call, description, [parts](Transport& transport) { transport.all_to_all(parts); }}, tensors);
}

StreamPoint Axis::send_and_receive(std::vector<PeerTensor> sends,
                                   std::vector<PeerTensor> receives) const {
  const AsOnNewThread plain;
  for (PeerTensor& each : sends) each.tensor = flat_bytes(each.tensor);
  for (PeerTensor& each : receives) each.tensor = flat_bytes(each.tensor);
  return launcher_->send_and_receive(sends, receives);
}

}  // namespace aliquot
