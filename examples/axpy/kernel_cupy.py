import cupy
import torch

axpy = cupy.RawKernel(
    r"""
extern "C" __global__ void axpy(const float* x, const float* y, float a, float* out, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = a * x[i] + y[i];
}
""",
    "axpy",
)


def run(x, y, a, out):
    arguments = (x.data_ptr(), y.data_ptr(), cupy.float32(a), out.data_ptr(), cupy.int32(len(x)))
    with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        axpy(((len(x) + 255) // 256,), (256,), arguments)
