// A torch extension that returns its result. The kernel's file includes nothing of torch's, and so
// compiles in seconds.
#include <torch/extension.h>

#include <c10/cuda/CUDAStream.h>

void launch(const void* gate_up, void* y, int rows, int width, cudaStream_t stream);

torch::Tensor run(torch::Tensor gate_up) {
  const int64_t rows = gate_up.size(0), width = gate_up.size(1) / 2;
  TORCH_CHECK(width % 8 == 0, "the width must be a multiple of 8");
  auto y = torch::empty({rows, width}, gate_up.options());
  launch(gate_up.data_ptr(), y.data_ptr(), rows, width, c10::cuda::getCurrentCUDAStream());
  return y;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
