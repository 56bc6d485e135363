"""The safetensors files that hold a workload's recorded inputs."""

import functools
import hashlib
import os
from collections.abc import Collection
from pathlib import Path

from kernelgauge.dataset.layout import path_part, place_of
from kernelgauge.dataset.writing import replace, writing
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, RandomInput, SafetensorsInput, ScalarInput, Workload
from kernelgauge.formats.base import digest
from kernelgauge.formats.dtypes import ITEM_BYTES, is_integer
from kernelgauge.formats.roles import role_of
from kernelgauge.formats.text import LFS_POINTER

_LEVELS_UP = 2


def locate(root: Path | None, written: str) -> Path:
    """Where a blob is. Other tools write its path from a folder above the root, or below it."""
    root = root or Path()
    parts = Path(written).parts
    above = [root.joinpath(*[".."] * levels, written) for levels in range(_LEVELS_UP + 1)]
    # What is left must still name a folder: a file's name alone may be another workload's.
    below = [root.joinpath(*parts[skipped:]) for skipped in range(1, len(parts) - 1)]
    return next(filter(os.path.isfile, [above[0], *below, *above[1:]]), above[0])


def blob_path(root: Path | None, name: str, source: SafetensorsInput) -> Path:
    """The file of input `name`. Raises InputError if it is missing or only a pointer."""
    path = locate(root, source.path)
    remedy = "download the dataset's blobs, fix the path, or use --generate-inputs"
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a name that is too long
        raise InputError(f"inputs.{name}.path: the blob {path} is missing; {remedy}")
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as error:
        words = f"{path} can't be read ({error.strerror})"
        raise InputError(f"inputs.{name}.path: {words}; fix its permissions") from None
    if start == LFS_POINTER:
        raise InputError(f'inputs.{name}.path: {path} is a Git LFS pointer; run "git lfs pull"')
    return path


def missing_blobs(root: Path | None, workload: Workload) -> dict[str, InputError]:
    """The recorded inputs whose files can't be read, and why."""
    missing = {}
    for name, source in workload.inputs.items():
        try:
            if isinstance(source, SafetensorsInput):
                blob_path(root, name, source)
        except InputError as error:
            missing[name] = error
    return missing


def without_blobs(definition: Definition, workload: Workload, names: Collection[str]) -> Workload:
    """The workload with these inputs generated, and with them the indices that must agree."""
    if not names:
        return workload
    inputs = dict(workload.inputs)
    for name, source in workload.inputs.items():
        spec = definition.inputs[name]
        is_known = (
            role_of(name) or definition.custom_inputs_entrypoint or ITEM_BYTES[spec.dtype] == 1
        )
        if name in names and is_integer(spec.dtype) and not is_known:
            raise InputError(
                f"inputs.{name}: no valid values are known for this integer input; "
                "use its blob, or give the definition a custom_inputs_entrypoint"
            )
        if name in names or (role_of(name) and isinstance(source, SafetensorsInput)):
            inputs[name] = RandomInput()
    return workload.model_copy(update={"inputs": inputs})


def write_blob(root: Path, definition: Definition, uuid: str, data: bytes) -> str:
    """Store a workload's safetensors file. Returns its path from the dataset's root."""
    name = path_part(f"{definition.name}_{uuid}")
    place = Path("blob/workloads", place_of(definition), f"{name}.safetensors")
    with writing(root, place) as path:
        if path.exists():
            raise InputError(f"{path}: exists already; give the workload another uuid")
        replace(path, data)
    return str(place)


def workload_hash(root: Path | None, workload: Workload) -> str:
    """Covers the axes and the inputs' values, wherever their files lie. Results store it."""
    inputs: list[object] = []
    for name, source in sorted(workload.inputs.items()):
        if isinstance(source, ScalarInput):
            inputs.append([name, source.value])
        elif isinstance(source, SafetensorsInput):
            inputs.append([name, source.tensor_key, file_hash(blob_path(root, name, source))])
        elif (source.scale, source.offset) != (1, 0):
            inputs.append([name, {"scale": source.scale, "offset": source.offset}])
    return digest([sorted(workload.axes.items()), inputs])


def file_hash(path: Path) -> str:
    status = path.stat()
    return _file_hash(path, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=4096)
def _file_hash(path: Path, size: int, changed_ns: int) -> str:
    content = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            content.update(block)
    return content.hexdigest()
