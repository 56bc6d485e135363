"""Exported libraries: written with a manifest, and found again on KERNELGAUGE_LIBRARY_PATH."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Literal

from kernelgauge.building import architecture, needs
from kernelgauge.building.compiling import compiled
from kernelgauge.building.paths import library_from
from kernelgauge.building.recipe import recipe_for, torch_abi
from kernelgauge.dataset.layout import path_part
from kernelgauge.dataset.writing import save_file
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, Solution, TensorSpec
from kernelgauge.formats.base import Model
from kernelgauge.formats.provenance import BuildPath
from kernelgauge.formats.reading import parse
from kernelgauge.formats.solution import SupportedBindings, solution_hash

_log = logging.getLogger(__name__)
_SUFFIX = ".manifest.json"


class Manifest(Model):
    version: Literal[1]
    library: str
    """The file's name, in the manifest's folder."""
    sha256: str
    symbol: str
    binding: SupportedBindings
    architectures: list[str]
    torch_abi: str | None
    """What a torch extension was built against. It loads nowhere else."""
    solution: str
    solution_hash: str
    definition: str
    axes: dict[str, int | None]
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    destination_passing_style: bool | None


def export(definition: Definition, solution: Solution, folder: Path, target: str) -> Path:
    """Write the solution's library and its manifest, whose path is returned."""
    if not needs.is_compiled(solution):
        raise InputError(
            f'"{solution.name}" is {solution.spec.language.value}, which has no library; '
            "export a CUDA or C++ solution"
        )
    recipe = recipe_for(solution, target)
    data = compiled(recipe).read_bytes()
    stem = path_part(solution.name) + (f".{target}" if recipe.architectures else "")
    manifest = Manifest(
        version=1,
        library=f"{stem}.so",
        sha256=hashlib.sha256(data).hexdigest(),
        symbol=solution.get_entry_symbol(),
        binding=recipe.binding,
        architectures=list(recipe.architectures),
        torch_abi=torch_abi() if recipe.binding is SupportedBindings.TORCH else None,
        solution=solution.name,
        solution_hash=solution_hash(solution),
        definition=definition.name,
        axes=dict.fromkeys(definition.axes) | definition.const_axes,
        inputs=definition.inputs,
        outputs=definition.outputs,
        destination_passing_style=solution.spec.destination_passing_style,
    )
    path = folder / f"{stem}{_SUFFIX}"
    save_file(folder / manifest.library, data)
    save_file(path, f"{manifest.model_dump_json(indent=2)}\n".encode())
    return path


def _exported(solution: Solution, target: str) -> Path | None:
    """An exported library of exactly this source that can be loaded here."""
    folders = filter(None, os.environ.get("KERNELGAUGE_LIBRARY_PATH", "").split(os.pathsep))
    wanted = solution_hash(solution)
    for path in (path for at in folders for path in sorted(Path(at).glob(f"*{_SUFFIX}"))):
        try:
            text = path.read_bytes()
            if wanted.encode() not in text:
                continue
            manifest = parse(Manifest, text, str(path))
            library = path.absolute().parent / Path(manifest.library).name
            if hashlib.sha256(library.read_bytes()).hexdigest() != manifest.sha256:
                raise InputError(f"{library}: is not the file that was exported; export it again")
        except (OSError, InputError) as error:
            _log.warning("an exported library is ignored: %s", error)
            continue
        codes = manifest.architectures
        fits = not codes or any(architecture.runs_on(code, target) for code in codes)
        if fits and manifest.solution_hash == wanted and manifest.torch_abi in (None, torch_abi()):
            return library
    return None


def library_of(solution: Solution, target: str, limit_s: float, path: BuildPath = "fast") -> Path:
    """An exported library, else one from the cache, else a new one."""
    return _exported(solution, target) or library_from(recipe_for(solution, target), path, limit_s)
