"""The compiled languages, rules and dialects. Each entry names its code as MODULE:NAME.

The command line's parser reads these tables, so this module imports no library.
"""

from typing import NamedTuple


class Language(NamedTuple):
    compiler: str
    """A function of a source file and `building.recipe.Options`, which returns a `Unit`."""
    suffixes: tuple[str, ...]
    uses_cuda: bool = False


LANGUAGES = {
    "cuda": Language("kernelgauge.building.recipe:cuda_unit", (".cu",), uses_cuda=True),
    "cpp": Language("kernelgauge.building.recipe:cpp_unit", (".cpp", ".cc", ".cxx", ".c")),
}
"""Sources in several of these count as the first."""


def for_cpu(language: str) -> bool:
    return language in LANGUAGES and not LANGUAGES[language].uses_cuda


def stub_languages() -> list[str]:
    return ["python", "triton", *LANGUAGES, "tilelang", "cupy"]


RULES = {
    "default": "kernelgauge.checking.default_rule:Scaled",
    "flashinfer": "kernelgauge.checking.tolerances:FlashInfer",
    "sol": "kernelgauge.checking.tolerances:Sol",
    "kernelbench": "kernelgauge.checking.tolerances:KernelBench",
}
"""Subclasses of `checking.rules.Rule`."""


class Dialect(NamedTuple):
    reader: str
    """A function like `dataset.sol.collect`."""
    zeroes_destinations: bool = False
    fills_by_name: bool = False
    """An input's name and description choose its random values, as in SOL-ExecBench."""
    has_models: bool = False
    """The reference and solutions are classes, as in KernelBench. Running one gives the tensors."""
    has_tasks: bool = False
    """As in GPU MODE, running the reference on a workload gives that workload's tensors, and a
    solution may import the reference's files."""
    may_overwrite_inputs: bool = False
    may_return_narrower: bool = False
    """An output may have a dtype that converts to the reference's without loss."""
    may_return_dict: bool = True
    has_baselines: bool = False
    """Scores are over a baseline solution, not over the reference."""


FLASHINFER_TRACE = Dialect("", may_return_dict=False, has_baselines=True)
DIALECTS = {
    "sol": Dialect("kernelgauge.dataset.sol:collect", zeroes_destinations=True, fills_by_name=True),
    "gpu_mode": Dialect(
        "kernelgauge.dataset.gpu_mode:collect",
        has_tasks=True,
        may_overwrite_inputs=True,
        may_return_narrower=True,
    ),
    "kernelbench": Dialect("kernelgauge.dataset.kernelbench:collect", has_models=True),
    "fi_trace": FLASHINFER_TRACE._replace(reader="kernelgauge.dataset.fi_trace:collect"),
}
