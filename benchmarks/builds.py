"""Build times beside torch.utils.cpp_extension.load, and how soon `check --watch` answers.

    python benchmarks/builds.py [extensions] [watch] [watch-cuda]

The extension is the starter dataset's, or without a GPU a C++ one. The other two need a GPU. Exits
1 if a target is missed.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import tvm_ffi  # noqa: F401 - imported ahead, as a running program has it
from targets import report
from torch.utils import cpp_extension

import kernelgauge
from kernelgauge.building import builder, toolchain
from kernelgauge.starter.writing import write_starter

EXAMPLES = Path(__file__).parents[1] / "examples/axpy"
ON_CPU = """#include <torch/extension.h>
torch::Tensor run(torch::Tensor x) { auto y = x.chunk(2, -1); return torch::silu(y[0]) * y[1]; }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
"""
INLINE = """from torch.utils.cpp_extension import load_inline
DECLARED = "torch::Tensor run(torch::Tensor x, torch::Tensor y, double a)"
CUDA = '''#include <torch/extension.h>
__global__ void axpy(const float* x, const float* y, float a, float* out, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) out[i] = a * x[i] + y[i];
}
''' + DECLARED + ''' {
  auto out = torch::empty_like(x);
  axpy<<<(x.numel() + 255) / 256, 256>>>(
      x.data_ptr<float>(), y.data_ptr<float>(), a, out.data_ptr<float>(), x.numel());
  return out;
}'''
run = load_inline("axpy", DECLARED + ";", CUDA, functions=["run"]).run
"""


def seconds(fn, *args, **kwargs):
    started = time.perf_counter()
    fn(*args, **kwargs)
    return time.perf_counter() - started


def extensions(scratch):
    write_starter(scratch / "starter", large=False)
    starter = kernelgauge.TraceSet.from_path(scratch / "starter")
    model = starter.get_solution("silu_and_mul_cuda_torch").model_dump()
    if not torch.cuda.is_available():
        model["spec"]["language"], model["sources"] = (
            "cpp",
            [{"path": "main.cpp", "content": ON_CPU}],
        )
    definition = starter.definitions[model["definition"]]

    def variant(mark):
        """With new code in each file, since a new comment alone compiles nothing."""
        added = {
            ".cpp": f"int host{mark}() {{ return 0; }}",
            ".cu": f"__global__ void device{mark}() {{}}",
        }
        sources = [
            s | {"content": f"{s['content']}{added.get(Path(s['path']).suffix, '')}\n"}
            for s in model["sources"]
        ]
        return kernelgauge.Solution(**model | {"sources": sources})

    # The second precompiles the headers, so that a machine's first build does not wait for them.
    builds_s = [seconds(kernelgauge.build, definition, variant(n)) for n in range(3)]
    for source in variant(3).sources:
        (scratch / source.path).write_text(source.content)
    files = [str(scratch / source.path) for source in variant(3).sources]
    headers = [*map(str, toolchain.wheel_headers())]
    torch_s = seconds(
        cpp_extension.load, "peer", files, extra_include_paths=headers, build_directory=str(scratch)
    )
    ours = ", ".join(f"{spent_s:.1f}" for spent_s in builds_s)
    print(f"three extensions in turn: {ours} s; torch's load {torch_s:.1f} s")

    # Built into the cache without being loaded, so that each is new to this process.
    native = starter.get_solution("rmsnorm_cuda" if torch.cuda.is_available() else "rmsnorm_cpp")
    target = builder.architecture.local_architecture() or builder.architecture.WITHOUT_GPU
    loads_ms = []
    for solution in (native, variant(4)):
        built_s = seconds(builder.library_of, solution, target, 600)
        for cached in (toolchain.compiler_at, toolchain.home_of, toolchain.torch):
            cached.cache_clear()
        loads_ms.append(
            1e3 * seconds(kernelgauge.build, starter.definitions[solution.definition], solution)
        )
        print(f"{solution.name}: builds in {built_s:.1f} s, then loads in {loads_ms[-1]:.0f} ms")
    first, second, third = (torch_s / spent_s for spent_s in builds_s)
    return {
        f"the first extension builds no slower ({first:.1f})": first >= 1,
        f"a second extension builds at least twice as fast ({second:.1f})": second >= 2,
        f"a third extension builds at least twice as fast ({third:.1f})": third >= 2,
        "a cached build loads in under 50 ms": max(loads_ms) < 50,
    }


def after_edits(kernel, edited):
    """Under `check --watch`, the seconds from each of three saves to its verdict, and that."""
    command = [sys.executable, "-m", "kernelgauge", "check", kernel, "--watch", "--json"]
    command += ["--reference", EXAMPLES / "reference.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            process.stdout.readline()
            for edit in range(1, 4):
                time.sleep(2)  # the author thinks
                started = time.perf_counter()
                kernel.write_text(edited(edit))
                evaluation = json.loads(process.stdout.readline())["evaluation"]
                if evaluation["status"] != "PASSED":
                    sys.exit(evaluation["log"])
                yield time.perf_counter() - started, evaluation
        finally:
            process.terminate()


def watch(scratch):
    kernel = Path(shutil.copy(EXAMPLES / "kernel_triton.py", scratch))
    source = kernel.read_text()
    # The kernel's own first call tells how long Triton takes to compile it.
    source += "\n\nimport time\n_run, _times = run, []\n\ndef run(x, y, a, out):\n"
    source += "    started = time.perf_counter()\n    _run(x, y, a, out)\n"
    source += "    if not _times:\n        _times.append(print(time.perf_counter() - started))\n"
    kernel.write_text(source)
    edits = [
        *after_edits(kernel, lambda n: source.replace("at < count", f"at + {n} < count + {n}"))
    ]
    wait_s = statistics.median(spent_s for spent_s, _ in edits)
    compile_s = statistics.median(float(found["log"].split()[-1]) for _, found in edits)
    print(f"watch: a verdict {wait_s:.2f} s after a save, of which Triton takes {compile_s:.2f} s")
    return {"a verdict within 1 s plus Triton's time": wait_s - compile_s < 1}


def watch_cuda(scratch):
    subprocess.run([sys.executable, "-m", "kernelgauge", "cache", "prepare"], check=True)
    targets = {}
    for name, source in (("axpy.cu", (EXAMPLES / "kernel.cu").read_text()), ("axpy.py", INLINE)):
        (kernel := scratch / name).write_text(source)
        edits = after_edits(
            kernel, lambda n, text=source: text.replace("i < count", f"i + {n} < count + {n}")
        )
        waits_s = sorted(spent_s for spent_s, _ in edits)
        shown = ", ".join(f"{wait_s:.2f}" for wait_s in waits_s)
        targets[f"an edit to {name} has its verdict in under 3 s ({shown})"] = waits_s[-1] < 3
    return targets


SECTIONS = {"extensions": extensions, "watch": watch, "watch-cuda": watch_cuda}


def main():
    targets = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KERNELGAUGE_CACHE_PATH"] = f"{scratch}/cache"
        os.environ["TRITON_CACHE_DIR"] = f"{scratch}/triton"
        for section in sys.argv[1:] or SECTIONS:
            targets |= SECTIONS[section](Path(scratch))
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
