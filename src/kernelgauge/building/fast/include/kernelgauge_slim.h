// Stands in for torch/extension.h in a file that needs pybind11 itself. Most of that header's cost
// is torch::nn, which kernels rarely use.
#include <torch/csrc/utils/pybind.h>
#include <ATen/Parallel.h>
#include <torch/csrc/Exceptions.h>
#include <torch/cuda.h>
#include <torch/types.h>
#include <torch/version.h>

#include <iostream>
