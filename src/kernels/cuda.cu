// Launches the kernels of device.h on CUDA. It needs no torch: the caller gives memory and stream.
#include <cuda_runtime.h>

#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "aliquot/error.h"
#include "kernels/device.h"

namespace aliquot {
namespace {

constexpr int64_t kElementsPerThread = 16;

/// A row of the grid shares one item.
__device__ Stripe own_stripe() {
  return {int64_t{blockIdx.x} * kBlockThreads + threadIdx.x, int64_t{gridDim.x} * kBlockThreads};
}

// Without __grid_constant__, indexing a list would copy it to every thread's own memory.
__global__ void __launch_bounds__(kBlockThreads)
    sum_kernel(const Elements out, const __grid_constant__ LaunchList<Term> terms, int64_t size) {
  sum_stripe(out, terms, size, own_stripe());
}

__global__ void __launch_bounds__(kBlockThreads)
    update_kernel(const __grid_constant__ LaunchList<UpdateItem> list, const double* factor) {
  const UpdateItem& item = list.items[blockIdx.y];
  if (own_stripe().first < item.size) update_stripe(item, factor, own_stripe());
}

__global__ void __launch_bounds__(kBlockThreads)
    norm_kernel(const __grid_constant__ LaunchList<NormItem> list, double* partials) {
  using Reduction = cub::BlockReduce<double, kBlockThreads>;
  __shared__ Reduction::TempStorage scratch;
  const double total = Reduction(scratch).Sum(norm_stripe(list.items[blockIdx.y], own_stripe()));
  if (threadIdx.x == 0) partials[blockIdx.y * kPartialSums + blockIdx.x] = total;
}

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw Error(std::string("a CUDA kernel could not be started: ") + cudaGetErrorString(status));
  }
}

unsigned blocks_for(int64_t size) {
  return static_cast<unsigned>(size / (kElementsPerThread * kBlockThreads) + 1);
}

template <class Kernel, class... Arguments>
void launch(DeviceQueue queue, dim3 grid, Kernel kernel, const Arguments&... arguments) {
  check(cudaSetDevice(queue.device));
  kernel<<<grid, kBlockThreads, 0, static_cast<cudaStream_t>(queue.stream)>>>(arguments...);
  check(cudaGetLastError());
}

void sum(DeviceQueue queue, Elements out, const LaunchList<Term>& terms, int64_t size) {
  launch(queue, blocks_for(size), sum_kernel, out, terms, size);
}

void update(DeviceQueue queue, const LaunchList<UpdateItem>& list, const double* factor) {
  int64_t largest = 0;
  for (int i = 0; i < list.count; ++i) largest = std::max(largest, list.items[i].size);
  launch(queue, dim3(blocks_for(largest), list.count), update_kernel, list, factor);
}

void norm(DeviceQueue queue, const LaunchList<NormItem>& list, double* partials) {
  launch(queue, dim3(kPartialSums, list.count), norm_kernel, list, partials);
}

constexpr DeviceKernels kCudaKernels{sum, update, norm};

}  // namespace

bool built_with_cuda() {
  return true;
}

const DeviceKernels* cuda_kernels(int device, std::string& obstacle) {
  cudaFuncAttributes attributes{};
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, update_kernel);
  if (status == cudaSuccess) return &kCudaKernels;
  obstacle = cudaGetErrorString(status);
  return nullptr;
}

}  // namespace aliquot
