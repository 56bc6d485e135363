// silu(gate) * up in bfloat16, in one launch. It rounds where the module does.
#include <cuda_bf16.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

struct alignas(16) Eight {
  __nv_bfloat16 at[8];
};

__global__ void gated_silu(const Eight* gate, const Eight* up, Eight* y, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= count) return;
  Eight own = gate[index];
  const Eight factors = up[index];
  for (int i = 0; i < 8; ++i) {
    const float x = own.at[i];
    own.at[i] = __nv_bfloat16(x / (1 + expf(-x))) * factors.at[i];
  }
  y[index] = own;
}

void run(tvm::ffi::TensorView gate, tvm::ffi::TensorView up, tvm::ffi::TensorView y) {
  TVM_FFI_ICHECK_EQ(gate.size(1) % 8, 0);
  const int64_t count = gate.numel() / 8;
  auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, gate.device().device_id));
  gated_silu<<<(count + 127) / 128, 128, 0, stream>>>(static_cast<const Eight*>(gate.data_ptr()),
                                                      static_cast<const Eight*>(up.data_ptr()),
                                                      static_cast<Eight*>(y.data_ptr()), count);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
