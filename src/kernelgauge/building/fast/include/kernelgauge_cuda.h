// What nvcc gives to a CUDA file's host code, for the C++ compiler.
#pragma once
#ifdef __CUDA_RUNTIME_H__
#error "cuda_runtime.h has been included without the overloads that it has for nvcc"
#endif

// cuda_runtime.h has its templates, such as cudaMemcpyToSymbol's, only for nvcc. Without them, a
// pointer's value would be taken for its symbol. So it alone is read as if by nvcc.
#include <cuda_runtime_api.h>
#include <channel_descriptor.h>
#include <driver_functions.h>
#include <library_types.h>
#include <vector_functions.h>

#include <utility>
#define __COMMON_FUNCTIONS_H__
#define __DEVICE_FUNCTIONS_H__
#define __DEVICE_LAUNCH_PARAMETERS_H__
#define __CUDACC__
#include <cuda_runtime.h>
#undef __CUDACC__

// These two put the float overloads into the global namespace. Without them, abs(0.5f) is 0.
#include <math.h>
#include <stdlib.h>

#include <algorithm>
#include <cassert>
#include <cstdio>
#include <cstring>
#include <ctime>

extern "C" unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, struct CUstream_st*);

namespace kernelgauge {
// Hands a launch's configuration to the kernel's stub. True if that failed.
struct Launch {
  unsigned status;
  // A template, because launches use braces, in which int to dim3 or size_t is a narrowing error.
  template <class Grid = dim3, class Block = dim3, class Count = size_t>
  Launch(Grid grid, Block block, Count shared_bytes = 0, struct CUstream_st* stream = nullptr)
      : status(__cudaPushCallConfiguration(grid, block, shared_bytes, stream)) {}
  explicit operator bool() const { return status != 0; }
};
}  // namespace kernelgauge

#define KERNELGAUGE_EXTREMES(Result, A, B, smaller, larger)                    \
  static inline Result min(A a, B b) { return smaller((Result)a, (Result)b); } \
  static inline Result max(A a, B b) { return larger((Result)a, (Result)b); }
#define KERNELGAUGE_PAIRS(Wide, Narrow, smaller, larger)        \
  KERNELGAUGE_EXTREMES(Narrow, Narrow, Narrow, smaller, larger) \
  KERNELGAUGE_EXTREMES(Wide, Wide, Narrow, smaller, larger)     \
  KERNELGAUGE_EXTREMES(Wide, Narrow, Wide, smaller, larger)     \
  KERNELGAUGE_EXTREMES(Wide, Wide, Wide, smaller, larger)
KERNELGAUGE_PAIRS(unsigned, int, std::min, std::max)
KERNELGAUGE_PAIRS(unsigned long, long, std::min, std::max)
KERNELGAUGE_PAIRS(unsigned long long, long long, std::min, std::max)
KERNELGAUGE_PAIRS(double, float, std::fmin, std::fmax)
#undef KERNELGAUGE_PAIRS
#undef KERNELGAUGE_EXTREMES
