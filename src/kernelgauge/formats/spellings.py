"""Older and foreign spellings of a record, rewritten to today's where their meaning is clear.

Each function takes any JSON data, and leaves what it does not know for validation to explain.
"""

import json
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from kernelgauge.errors import InputError
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import functions_in
from kernelgauge.formats.expressions import syntax_of
from kernelgauge.formats.solution import COMPILED_SUFFIXES

_DTYPES = {
    "float8_e4m3": "float8_e4m3fn",
    "float4_e2m1fn_x2": "float4_e2m1",
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}
# SOL-ExecBench's names. Where a solution lists several, the first that is here counts.
_LANGUAGES = {
    **dict.fromkeys(("cuda_cpp", "cutlass", "cudnn", "cublas"), "cuda"),
    "triton": "triton",
    **dict.fromkeys(("pytorch", "cute_dsl", "cutile", "cudnn_frontend"), "python"),
    "c++": "cpp",
}
_PACKAGES = {"cute_dsl": "cutlass", "cutile": "cuda-tile", "cudnn_frontend": "cudnn"}
_SOL_FLAGS = {"cuda_cflags": ["-O3", "--use_fast_math"]}
_HELPERS = ("custom_inputs_entrypoint", "custom_check_entrypoint")

Data = dict[str, Any]


def definition(data: Data) -> Data:
    data = _without_nulls(data)
    data["op_type"] = data.get("op_type") or data.get("type") or "custom"
    axes = data["axes"] = _each(data.get("axes", {}), _tagged)
    for group in data.keys() & {"inputs", "outputs"}:
        data[group] = _each(data[group], lambda spec: _tensor(spec, axes))
    if isinstance(source := data.setdefault("reference", ""), str):
        data["reference"] = _with_run(source, [data.get(key) for key in _HELPERS])
    if isinstance(listed := data.get("constraints"), list):
        prose = [text for text in listed if isinstance(text, str) and not _is_expression(text)]
        data["constraints"] = [text for text in listed if text not in prose]
        if prose:
            data["description"] = " ".join([str(data.get("description", "")), *prose]).strip()
    return data


def solution(data: Data) -> Data:
    data = {"author": "unknown"} | _without_nulls(data)
    if not isinstance(data.get("spec"), dict):
        return data
    spec = data["spec"] = {"target_hardware": ["any"]} | _without_nulls(data["spec"])
    if "language" not in spec and isinstance(spec.get("languages"), list):
        _from_languages(spec, [str(name).lower() for name in spec["languages"]])
    if isinstance(language := _lower(spec.get("language")), str):
        spec["language"] = _LANGUAGES.get(language, language)
    if isinstance(binding := _lower(spec.get("binding")), str):
        spec["binding"] = binding.replace("_", "-")
    for key in ("target_hardware", "dependencies"):
        if isinstance(spec.get(key), str):
            spec[key] = [spec[key]]
    if isinstance(entry := spec.get("entry_point"), str) and "::" not in entry:
        spec["entry_point"] = _entry_point(entry, data.get("sources"))
    return data


def workload(data: Data) -> Data:
    data = {"axes": {}, "inputs": {}} | _without_nulls(data)
    data["inputs"] = _each(data["inputs"], _descriptor)
    if data.get("uuid", "") == "":  # from the contents, so that a result finds its workload
        data["uuid"] = digest(json.dumps([data["axes"], data["inputs"]], sort_keys=True))[:32]
    elif type(data["uuid"]) is int:
        data["uuid"] = str(data["uuid"])
    return data


def trace(data: Data) -> Data:
    return {key: value for key, value in data.items() if value not in (None, "", {})} | {
        key: rewrite(data[key])
        for key, rewrite in (("workload", workload), ("evaluation", _evaluation))
        if isinstance(data.get(key), dict) and data[key]
    }


def _evaluation(data: Data) -> Data:
    data = {"timestamp": "unknown"} | _without_nulls(data)
    data.setdefault("log", f"see {data['log_file']}" if "log_file" in data else "")
    status = data["status"] = data["status"].upper() if _is_text(data, "status") else None
    if status == "INVALID_REFERENCE":
        raise InputError(
            "evaluation.status: INVALID_REFERENCE is no verdict on a solution; "
            "fix the reference and run it again"
        )
    if status == "REWARD_HACK":
        data |= {"status": "RUNTIME_ERROR", "log": f"REWARD_HACK\n{data['log']}"}
    if isinstance(environment := data.get("environment"), dict) and "device" in environment:
        data["environment"] = {"hardware": environment["device"]} | environment
    if status != "PASSED":  # older writers filled these with zeros
        data.pop("performance", None)
        if status != "INCORRECT_NUMERICAL":
            data.pop("correctness", None)
    return data


def _from_languages(spec: Data, names: list[str]) -> None:
    unknown = [name for name in names if name not in _LANGUAGES]
    spec["language"] = next(iter(unknown or [n for n in _LANGUAGES if n in names]), None)
    needed = [_PACKAGES[name] for name in names if name in _PACKAGES]
    if _LANGUAGES.get(spec["language"]) == "cuda":
        needed = [name for name in names if name != "cuda_cpp"]
        spec.setdefault("binding", "torch")
        if isinstance(options := spec.get("compile_options", {}), dict):
            spec["compile_options"] = _SOL_FLAGS | options
    if isinstance(declared := spec.get("dependencies", []), list):
        spec["dependencies"] = declared + [name for name in needed if name not in declared]


def _entry_point(entry: str, sources: Any) -> str:
    """A file alone means its `run`; a function alone, the one file that defines it."""
    listed = sources if isinstance(sources, list) else []
    texts = {s["path"]: str(s.get("content")) for s in listed if _is_text(s, "path")}
    if entry in texts:
        return f"{entry}::run"
    name = re.escape(entry)
    defining = re.compile(
        rf'^(def |class )?{name}\b|\.def\s*\(\s*"{name}"|_FUNC\s*\(\s*{name}\b', re.M
    )
    code = [path for path in texts if PurePosixPath(path).suffix in (".py", *COMPILED_SUFFIXES)]
    files = [path for path in code if defining.search(texts[path])]
    return f"{files[0]}::{entry}" if len(files) == 1 and entry.isidentifier() else entry


def _tensor(spec: Data, axes: Any) -> Data:
    spec = dict(spec)
    if isinstance(dtype := _lower(spec.get("dtype")), str):
        dtype = dtype.removeprefix("torch.")
        spec["dtype"] = _DTYPES.get(dtype, dtype)
    if isinstance(spec.get("shape"), list) and isinstance(axes, dict):
        spec["shape"] = [str(size) if type(size) is int else size for size in spec["shape"]]
        for size in spec["shape"]:
            if isinstance(size, str) and re.fullmatch("[0-9]{1,18}", size):
                axes.setdefault(size, {"type": "const", "value": int(size)})
    return spec


def _with_run(source: str, helpers: list[object]) -> str:
    """A reference whose one function has another name gets a `run` that calls it."""
    try:
        names = [name for name in functions_in(source) if name not in helpers]
    except InputError:
        return source
    public = [name for name in names if name[0] != "_"] or names
    if len(public) != 1 or "run" in names:
        return source
    name = public[0]
    return (
        f"{source}\n\n\nimport functools\n\n\n@functools.wraps({name})\n"
        f"def run(*args, **kwargs):\n    return {name}(*args, **kwargs)\n"
    )


def _descriptor(data: Data) -> Data:
    data = _tagged(data)
    return {"type": "random", "custom": True} if data.get("type") == "custom" else data


def _is_expression(text: str) -> bool:
    try:
        syntax_of(text)
    except InputError:
        return False
    return True


def _tagged(data: Data) -> Data:
    return data | {"type": _lower(data["type"])} if "type" in data else data


def _each(group: Any, rewrite: Callable[[Data], Data]) -> Any:
    if not isinstance(group, dict):
        return group
    return {name: rewrite(item) if isinstance(item, dict) else item for name, item in group.items()}


def _is_text(data: Any, key: str) -> bool:
    return isinstance(data, dict) and isinstance(data.get(key), str)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _without_nulls(data: Data) -> Data:
    return {key: value for key, value in data.items() if value is not None}
