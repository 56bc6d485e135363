#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

void run(tvm::ffi::TensorView x, tvm::ffi::TensorView y, double a, tvm::ffi::TensorView out) {
  const auto* xs = static_cast<const float*>(x.data_ptr());
  const auto* ys = static_cast<const float*>(y.data_ptr());
  auto* results = static_cast<float*>(out.data_ptr());
  for (int64_t i = 0, count = x.numel(); i < count; ++i) results[i] = float(a) * xs[i] + ys[i];
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
