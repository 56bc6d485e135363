"""Kernelgauge tells whether a GPU kernel is right and how fast it really is.

The names in `__all__` are the public interface; the subpackages are private. Each name loads on
first use, so importing this package imports neither torch nor pydantic.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelgauge.building.builder import build
    from kernelgauge.dataset.traceset import TraceSet
    from kernelgauge.errors import BuildError, KernelgaugeError
    from kernelgauge.evaluating.benchmark import Benchmark
    from kernelgauge.evaluating.config import BenchmarkConfig
    from kernelgauge.formats import (
        AxisConst,
        AxisVar,
        BuildSpec,
        Correctness,
        Definition,
        Environment,
        Evaluation,
        EvaluationStatus,
        Measurement,
        Performance,
        RandomInput,
        SafetensorsInput,
        ScalarInput,
        Solution,
        SourceFile,
        SupportedLanguages,
        TensorSpec,
        Trace,
        Workload,
    )
    from kernelgauge.timing.measuring import measure
    from kernelgauge.timing.rivals import Comparison, compare

__version__ = "0.1.0"

__all__ = [
    "AxisConst",
    "AxisVar",
    "Benchmark",
    "BenchmarkConfig",
    "BuildError",
    "BuildSpec",
    "Comparison",
    "Correctness",
    "Definition",
    "Environment",
    "Evaluation",
    "EvaluationStatus",
    "KernelgaugeError",
    "Measurement",
    "Performance",
    "RandomInput",
    "SafetensorsInput",
    "ScalarInput",
    "Solution",
    "SourceFile",
    "SupportedLanguages",
    "TensorSpec",
    "Trace",
    "TraceSet",
    "Workload",
    "build",
    "compare",
    "measure",
]

_HOMES = dict.fromkeys(__all__, "formats") | {
    "Benchmark": "evaluating.benchmark",
    "BenchmarkConfig": "evaluating.config",
    "BuildError": "errors",
    "Comparison": "timing.rivals",
    "KernelgaugeError": "errors",
    "TraceSet": "dataset.traceset",
    "build": "building.builder",
    "compare": "timing.rivals",
    "measure": "timing.measuring",
}


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext kernelgauge` calls."""
    import_module(f"{__name__}.notebook.magics").register(shell)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
