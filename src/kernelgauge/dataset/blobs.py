"""The safetensors files that hold a workload's recorded inputs."""

import functools
import hashlib
from pathlib import Path

from kernelgauge.dataset.writing import path_part, place_of, replace, writing
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, SafetensorsInput, ScalarInput, Workload
from kernelgauge.formats.base import digest

_LFS_POINTER = b"version https://git-lfs"


def blob_path(root: Path | None, name: str, source: SafetensorsInput) -> Path:
    """The file of input `name`. Raises InputError if it is missing or only a pointer."""
    path = (root or Path()) / source.path
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except (OSError, ValueError) as error:
        raise InputError(
            f"inputs.{name}.path: {path} can't be read ({getattr(error, 'strerror', error)}); "
            "download the dataset's blobs or fix the path"
        ) from None
    if start == _LFS_POINTER:
        raise InputError(f'inputs.{name}.path: {path} is a Git LFS pointer; run "git lfs pull"')
    return path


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
