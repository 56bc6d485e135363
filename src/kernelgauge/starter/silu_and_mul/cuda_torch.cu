#include <cuda_bf16.h>
#include <cuda_runtime.h>

struct alignas(16) Eight {
  __nv_bfloat16 at[8];
};

__global__ void silu_and_mul(const Eight* gate_up, Eight* y, int groups) {
  const size_t row = blockIdx.x;
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= groups) return;
  Eight gate = gate_up[2 * row * groups + column];
  const Eight up = gate_up[(2 * row + 1) * groups + column];
  for (int i = 0; i < 8; ++i) {
    const float g = __bfloat162float(gate.at[i]);
    gate.at[i] = __float2bfloat16(g / (1 + __expf(-g)) * __bfloat162float(up.at[i]));
  }
  y[row * groups + column] = gate;
}

void launch(const void* gate_up, void* y, int rows, int width, cudaStream_t stream) {
  const int groups = width / 8, threads = 256;
  silu_and_mul<<<dim3(rows, (groups + threads - 1) / threads), threads, 0, stream>>>(
      static_cast<const Eight*>(gate_up), static_cast<Eight*>(y), groups);
}
