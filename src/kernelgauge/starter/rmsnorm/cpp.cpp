// Two passes over each row on the CPU; bound through tvm-ffi.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <bit>
#include <cmath>
#include <cstdint>

// A bfloat16 is the upper half of a float.
static float widen(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

static uint16_t round_to_even(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void run(tvm::ffi::TensorView x, tvm::ffi::TensorView weight, tvm::ffi::TensorView y) {
  const int64_t rows = x.size(0), width = x.size(1);
  const auto* scales = static_cast<const uint16_t*>(weight.data_ptr());
  for (int64_t row = 0; row < rows; ++row) {
    const auto* in = static_cast<const uint16_t*>(x.data_ptr()) + row * width;
    auto* out = static_cast<uint16_t*>(y.data_ptr()) + row * width;
    float squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += widen(in[i]) * widen(in[i]);
    const float scale = 1 / std::sqrt(squares / width + 1e-5f);
    for (int64_t i = 0; i < width; ++i) out[i] = round_to_even(widen(in[i]) * scale * widen(scales[i]));
  }
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
