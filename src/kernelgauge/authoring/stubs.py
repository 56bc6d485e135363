"""A first solution for a definition: it builds, has the right arguments, and awaits its body."""

import keyword
import re

from kernelgauge.dataset.gpu_mode import ENTRY, REFERENCE_ENTRY
from kernelgauge.dataset.kernelbench import SOLUTION_CLASS
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, DType, Solution, TensorSpec
from kernelgauge.formats.definition import conventions, written_reference
from kernelgauge.formats.solution import SupportedBindings, sources_of
from kernelgauge.supported import LANGUAGES, for_cpu

_CPP_WORDS = re.compile(
    r"auto|bool|case|char|class|const|default|delete|do|double|float|int|long|new|operator|private|public"
    r"|register|short|signed|static|struct|switch|template|this|union|unsigned|void|volatile|catch"
    r"|enum|explicit|export|extern|false|friend|goto|inline|mutable|namespace|protected|sizeof|throw"
    r"|true|typedef|typename|using|virtual|xor"
)
_RESERVED_NAMES = ("run", "kernel", "stream", "BLOCK", "cupy", "tl", "torch")
_TRITON = """\
import triton
import triton.language as tl


@triton.jit
def kernel({parameters}, BLOCK: tl.constexpr):
    pass  # Write the kernel here.


def run({parameters}):
{about}
    kernel[(1,)]({parameters}, BLOCK=1024)
"""
_TILELANG = """\
import tilelang
import tilelang.language as T


def run({parameters}):
{about}
    pass  # Build a kernel with tilelang.jit, and call it here.
"""
_CUPY = '''\
import cupy
import torch

kernel = cupy.RawKernel(
    r"""
extern "C" __global__ void kernel({pointers}) {{
  // Write the kernel here.
}}
""",
    "kernel",
)


def run({parameters}):
{about}
    with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        kernel((1,), (128,), ({addresses},))
'''
_NATIVE = """\
{includes}
{kernel}
{about}
void run({parameters}) {{
{body}
}}

{export}
"""
_KERNEL = "\n__global__ void kernel({pointers}) {{\n  // Write the kernel here.\n}}\n"
_TVM_FFI = {
    "includes": "#include <tvm/ffi/container/tensor.h>\n#include <tvm/ffi/function.h>",
    "cuda": "#include <cuda_runtime.h>\n#include <tvm/ffi/extra/c_env_api.h>",
    "tensor": "tvm::ffi::TensorView",
    "stream": "static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, {0}.device().device_id))",
    "export": "TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);",
}
_TORCH = {
    "includes": "#include <torch/extension.h>",
    "cuda": "#include <c10/cuda/CUDAStream.h>",
    "tensor": "torch::Tensor",
    "stream": "c10::cuda::getCurrentCUDAStream()",
    "export": 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }',
}


def stub(
    definition: Definition, language: str, binding: SupportedBindings, author: str
) -> Solution:
    """The Python one is the reference itself. The others take destinations and write nothing.

    For a KernelBench problem it is the problem's own model.
    """
    is_native, is_model = language in LANGUAGES, conventions(definition).has_models
    is_task = conventions(definition).has_tasks
    path = f"kernel{LANGUAGES[language].suffixes[0]}" if is_native else "kernel.py"
    if is_model or is_task:
        text = _in_python(definition, is_native)
    else:
        text = _function(definition, language, binding)
    spec = {
        "language": "python" if language == "cupy" else language,
        "target_hardware": ["cpu" if for_cpu(language) else "cuda"],
        "entry_point": f"{path}::{SOLUTION_CLASS if is_model else ENTRY if is_task else 'run'}",
        "destination_passing_style": language != "python" and not (is_model or is_task),
        "binding": binding if is_native else None,
    }
    about = {
        "name": f"{definition.name}_{language}",
        "definition": definition.name,
        "author": author,
    }
    # A copy of the reference needs its neighbours.
    files = definition.reference_files if is_model or language == "python" else {}
    sources = sources_of({path: text} | {name: files[name] for name in files if name != path})
    return Solution.model_validate(about | {"spec": spec, "sources": sources})


def _in_python(definition: Definition, is_native: bool) -> str:
    is_task = conventions(definition).has_tasks
    if is_native:
        solver = f"a function {ENTRY}" if is_task else f"a class {SOLUTION_CLASS}"
        raise InputError(
            f'"{definition.name}" is solved by {solver}; choose the language '
            "python, and build CUDA in it with torch's load_inline"
        )
    if is_task:
        return re.sub(rf"\b{REFERENCE_ENTRY}\b", ENTRY, definition.reference_files["reference.py"])
    return re.sub(r"\bModel\b", SOLUTION_CLASS, written_reference(definition))


def _function(definition: Definition, language: str, binding: SupportedBindings) -> str:
    if language == "python":
        return definition.reference
    if definition.arguments or any(spec.variable_size for spec in definition.outputs.values()):
        raise InputError(
            f'"{definition.name}" has nested arguments or an output of variable size, which only '
            "a Python function can handle; choose the language python, and launch a kernel from it"
        )
    specs = definition.inputs | definition.outputs
    names = dict(zip(_identifiers(list(specs)), specs.values(), strict=True))
    if language in LANGUAGES:
        return _native(definition, names, LANGUAGES[language].uses_cuda, binding)
    tensors = [name for name, spec in names.items() if spec.shape is not None]
    return {"triton": _TRITON, "tilelang": _TILELANG, "cupy": _CUPY}[language].format(
        parameters=", ".join(names),
        about=_argument_comments(definition, names, "    #"),
        pointers=", ".join(f"void* {name}" for name in tensors),
        addresses=", ".join(f"{name}.data_ptr()" for name in tensors),
    )


def _native(
    definition: Definition, names: dict[str, TensorSpec], on_cuda: bool, binding: SupportedBindings
) -> str:
    words = _TORCH if binding is SupportedBindings.TORCH else _TVM_FFI
    # A scalar output arrives as a tensor with no axes.
    scalars = [n for n in list(names)[: len(definition.inputs)] if names[n].shape is None]
    tensors = [name for name in names if name not in scalars]
    kinds = {name: _scalar(names[name].dtype) for name in scalars}
    includes, kernel, body = words["includes"], "", "  // Write the function here."
    if on_cuda:
        includes += f"\n{words['cuda']}"
        pointers = ", ".join(f"{kinds.get(name, 'void*')} {name}" for name in names)
        kernel = _KERNEL.format(pointers=pointers)
        arguments = ", ".join(name if name in kinds else f"{name}.data_ptr()" for name in names)
        body = f"  cudaStream_t stream = {words['stream'].format(*tensors)};\n"
        body += f"  kernel<<<1, 128, 0, stream>>>({arguments});"
    return _NATIVE.format(
        includes=includes,
        kernel=kernel,
        about=_argument_comments(definition, names, "//"),
        parameters=", ".join(f"{kinds.get(name, words['tensor'])} {name}" for name in names),
        body=body,
        export=words["export"],
    )


def _scalar(dtype: DType) -> str:
    return "bool" if dtype is DType.BOOL else "int64_t" if "int" in dtype.value else "double"


def _argument_comments(definition: Definition, names: dict[str, TensorSpec], comment: str) -> str:
    sizes, lines = definition.const_axes, []
    for place, (name, spec) in enumerate(names.items()):
        axes = [str(sizes.get(axis, re.sub(r"\W", "_", axis))) for axis in spec.shape or ()]
        shape = "scalar" if spec.shape is None else f"[{', '.join(axes)}]"
        role = ", to update" if spec.in_place else ""
        if place >= len(definition.inputs):
            role = ", to fill"
        lines.append(f"{comment} {name}: {spec.dtype.value} {shape}{role}")
    return "\n".join(lines)


def _identifiers(names: list[str]) -> list[str]:
    """The names as Python and C++ both accept them."""
    taken: list[str] = []
    for name in names:
        identifier = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        while (
            identifier in (*taken, *_RESERVED_NAMES)
            or keyword.iskeyword(identifier)
            or _CPP_WORDS.fullmatch(identifier)
        ):
            identifier += "_"
        taken.append(identifier)
    return taken
