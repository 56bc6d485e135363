// RMSNorm in float32 on the CPU, in one call where the module makes six.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <cmath>

void run(tvm::ffi::TensorView x, tvm::ffi::TensorView weight, tvm::ffi::TensorView y) {
  const int64_t width = x.size(1);
  const auto* scales = static_cast<const float*>(weight.data_ptr());
  const auto* in = static_cast<const float*>(x.data_ptr());
  auto* out = static_cast<float*>(y.data_ptr());
  for (int64_t row = 0; row < x.size(0); ++row, in += width, out += width) {
    float squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += in[i] * in[i];
    const float scale = 1 / std::sqrt(squares / width + 1e-5f);
    for (int64_t i = 0; i < width; ++i) out[i] = in[i] * scale * scales[i];
  }
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
