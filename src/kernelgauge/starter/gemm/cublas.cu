// cuBLAS called directly, on the caller's stream; bound through tvm-ffi.
#include <cublas_v2.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

static void check(cublasStatus_t status) {
  TVM_FFI_ICHECK(status == CUBLAS_STATUS_SUCCESS) << cublasGetStatusString(status);
}

void run(tvm::ffi::TensorView a, tvm::ffi::TensorView b, tvm::ffi::TensorView c) {
  static cublasHandle_t handle = nullptr;
  if (!handle) check(cublasCreate(&handle));
  check(cublasSetStream(
      handle, static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, a.device().device_id))));
  const int m = a.size(0), k = a.size(1), n = b.size(0);
  const float one = 1, zero = 0;
  // cuBLAS is column-major, so it computes the transpose: C' = B A'.
  check(cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, n, m, k, &one, b.data_ptr(), CUDA_R_16F, k,
                     a.data_ptr(), CUDA_R_16F, k, &zero, c.data_ptr(), CUDA_R_16F, n,
                     CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
