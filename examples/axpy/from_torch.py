"""python from_torch.py LIBRARY DEVICE"""

import sys

import torch
import tvm_ffi

library = tvm_ffi.load_module(sys.argv[1])
x, y = torch.arange(4.0, device=sys.argv[2]), torch.ones(4, device=sys.argv[2])
out = torch.empty_like(x)
library.run(x, y, 2.0, out)  # on torch's current stream
print(*out.int().tolist())
