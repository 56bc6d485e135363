"""python from_cupy.py LIBRARY"""

import sys

import cupy
import tvm_ffi

library = tvm_ffi.load_module(sys.argv[1])
x, y = cupy.arange(4, dtype="float32"), cupy.ones(4, dtype="float32")
out = cupy.empty_like(x)
with tvm_ffi.use_raw_stream(
    tvm_ffi.device("cuda", x.device.id), cupy.cuda.get_current_stream().ptr
):
    library.run(*map(tvm_ffi.from_dlpack, (x, y)), 2.0, tvm_ffi.from_dlpack(out))
print(*out.astype(int).tolist())
