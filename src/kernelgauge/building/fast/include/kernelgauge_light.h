// Stands in for torch/extension.h in a file that needs tensors and at most a plain module.
#pragma once
#include <torch/types.h>
#include <ATen/Parallel.h>
#include <torch/cuda.h>
#include <torch/version.h>
#include <Python.h>

#include <iostream>

#include "kernelgauge_module.h"
