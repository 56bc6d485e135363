"""Kernelgauge tells whether a GPU kernel is right and how fast it really is.

The names in `__all__` are the public interface; so are those of `agents`. Each name loads on
first use, so importing this package imports neither torch nor pydantic.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelgauge.agents import FFI_PROMPT, FFI_PROMPT_SIMPLE
    from kernelgauge.building.builder import build
    from kernelgauge.checker.checker import Checker, check
    from kernelgauge.checker.verdict import Verdict
    from kernelgauge.dataset.traceset import TraceSet
    from kernelgauge.errors import BuildError, KernelgaugeError
    from kernelgauge.evaluating.benchmark import Benchmark
    from kernelgauge.evaluating.config import BenchmarkConfig, EvalConfig
    from kernelgauge.formats import (
        AxisConst,
        AxisExpr,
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
    from kernelgauge.runtime.config import (
        ApplyConfig,
        ApplyConfigRegistry,
        TracingConfig,
        TracingConfigRegistry,
        get_attention_only_configs,
        get_default_configs,
        get_default_registry,
        get_full_configs,
    )
    from kernelgauge.runtime.enabling import (
        apply_stats,
        disable_apply,
        disable_tracing,
        enable_apply,
        enable_tracing,
    )
    from kernelgauge.runtime.policies import PolicyRegistry, WorkloadEntry
    from kernelgauge.timing.comparing import Comparison, compare
    from kernelgauge.timing.measuring import measure

__version__ = "0.1.0"

__all__ = [
    "FFI_PROMPT",
    "FFI_PROMPT_SIMPLE",
    "ApplyConfig",
    "ApplyConfigRegistry",
    "AxisConst",
    "AxisExpr",
    "AxisVar",
    "Benchmark",
    "BenchmarkConfig",
    "BuildError",
    "BuildSpec",
    "Checker",
    "Comparison",
    "Correctness",
    "Definition",
    "Environment",
    "EvalConfig",
    "Evaluation",
    "EvaluationStatus",
    "KernelgaugeError",
    "Measurement",
    "Performance",
    "PolicyRegistry",
    "RandomInput",
    "SafetensorsInput",
    "ScalarInput",
    "Solution",
    "SourceFile",
    "SupportedLanguages",
    "TensorSpec",
    "Trace",
    "TraceSet",
    "TracingConfig",
    "TracingConfigRegistry",
    "Verdict",
    "Workload",
    "WorkloadEntry",
    "apply",
    "apply_stats",
    "build",
    "check",
    "compare",
    "disable_apply",
    "disable_tracing",
    "enable_apply",
    "enable_tracing",
    "get_attention_only_configs",
    "get_default_configs",
    "get_default_registry",
    "get_full_configs",
    "measure",
]

_HOMES = dict.fromkeys(__all__, "formats") | {
    "ApplyConfig": "runtime.config",
    "ApplyConfigRegistry": "runtime.config",
    "Benchmark": "evaluating.benchmark",
    "BenchmarkConfig": "evaluating.config",
    "BuildError": "errors",
    "Checker": "checker.checker",
    "Comparison": "timing.comparing",
    "EvalConfig": "evaluating.config",
    "FFI_PROMPT": "agents",
    "FFI_PROMPT_SIMPLE": "agents",
    "KernelgaugeError": "errors",
    "PolicyRegistry": "runtime.policies",
    "TraceSet": "dataset.traceset",
    "TracingConfig": "runtime.config",
    "TracingConfigRegistry": "runtime.config",
    "Verdict": "checker.verdict",
    "WorkloadEntry": "runtime.policies",
    "apply": "runtime.dispatch",
    "apply_stats": "runtime.enabling",
    "build": "building.builder",
    "check": "checker.checker",
    "compare": "timing.comparing",
    "disable_apply": "runtime.enabling",
    "disable_tracing": "runtime.enabling",
    "enable_apply": "runtime.enabling",
    "enable_tracing": "runtime.enabling",
    "get_attention_only_configs": "runtime.config",
    "get_default_configs": "runtime.config",
    "get_default_registry": "runtime.config",
    "get_full_configs": "runtime.config",
    "measure": "timing.measuring",
}


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext kernelgauge` calls."""
    shell.register_magics(import_module(f"{__name__}.notebook.magics").GpuMagics)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
