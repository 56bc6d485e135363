// One block per row, held in registers; bound through tvm-ffi.
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

constexpr int kWidth = 4096, kPerThread = 8, kThreads = kWidth / kPerThread;

struct alignas(16) Values {
  __nv_bfloat16 at[kPerThread];
};

__device__ float warp_sum(float value) {
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

__global__ void rmsnorm(const Values* x, const Values* weight, Values* y) {
  __shared__ float sums[kThreads / 32];
  const size_t index = size_t{blockIdx.x} * kThreads + threadIdx.x;
  const Values scales = weight[threadIdx.x];
  Values own = x[index];
  float squares = 0;
  for (int i = 0; i < kPerThread; ++i) squares += float(own.at[i]) * float(own.at[i]);
  squares = warp_sum(squares);
  const int lane = threadIdx.x % 32;
  if (lane == 0) sums[threadIdx.x / 32] = squares;
  __syncthreads();
  const float scale = rsqrtf(warp_sum(lane < kThreads / 32 ? sums[lane] : 0) / kWidth + 1e-5f);
  for (int i = 0; i < kPerThread; ++i) own.at[i] = float(own.at[i]) * scale * float(scales.at[i]);
  y[index] = own;
}

void run(tvm::ffi::TensorView x, tvm::ffi::TensorView weight, tvm::ffi::TensorView y) {
  TVM_FFI_ICHECK_EQ(x.size(1), kWidth);
  auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
  rmsnorm<<<x.size(0), kThreads, 0, stream>>>(static_cast<const Values*>(x.data_ptr()),
                                              static_cast<const Values*>(weight.data_ptr()),
                                              static_cast<Values*>(y.data_ptr()));
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
