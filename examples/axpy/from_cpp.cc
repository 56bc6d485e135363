// LIB=$(tvm-ffi-config --libdir) INCLUDE=$(tvm-ffi-config --includedir)
// For the CPU:  c++ -std=c++20 from_cpp.cc -I$INCLUDE -L$LIB -ltvm_ffi -Wl,-rpath,$LIB
// For a GPU:    nvcc -std=c++20 -DON_GPU from_cpp.cc -I$INCLUDE -L$LIB -ltvm_ffi -Xlinker -rpath=$LIB
// ./a.out LIBRARY
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <cstdio>
#ifdef ON_GPU
#include <cuda_runtime.h>
#endif

int main(int, char** argv) {
  float host[3][4] = {{0, 1, 2, 3}, {1, 1, 1, 1}, {}};
  float* data = host[0];
  DLDevice device{kDLCPU, 0};
#ifdef ON_GPU
  device.device_type = kDLCUDA;
  cudaMalloc(&data, sizeof host);
  cudaMemcpy(data, host, sizeof host, cudaMemcpyHostToDevice);
#endif
  int64_t count = 4, stride = 1;
  DLTensor x{data, device, 1, {kDLFloat, 32, 1}, &count, &stride, 0}, y = x, out = x;
  y.data = data + 4;
  out.data = data + 8;

  auto library = tvm::ffi::Module::LoadFromFile(argv[1]);
  library->GetFunction("run").value()(&x, &y, 2.0, &out);  // on the default stream
#ifdef ON_GPU
  if (cudaMemcpy(host, data, sizeof host, cudaMemcpyDeviceToHost) != cudaSuccess) return 1;
#endif
  std::printf("%g %g %g %g\n", host[2][0], host[2][1], host[2][2], host[2][3]);
}
