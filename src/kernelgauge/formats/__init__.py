"""The FlashInfer-Trace records, and what Kernelgauge adds to them. No torch."""

from kernelgauge.formats.definition import AxisConst, AxisExpr, AxisVar, Definition, TensorSpec
from kernelgauge.formats.dtypes import DType
from kernelgauge.formats.measurement import Cache, Clock, Estimate, KernelTime, Measurement
from kernelgauge.formats.record import Cause, Phase, Record, Settings
from kernelgauge.formats.solution import BuildSpec, Solution, SourceFile, SupportedLanguages
from kernelgauge.formats.trace import (
    Correctness,
    Environment,
    Evaluation,
    EvaluationStatus,
    Performance,
    Trace,
)
from kernelgauge.formats.workload import RandomInput, SafetensorsInput, ScalarInput, Workload

__all__ = [
    "AxisConst",
    "AxisExpr",
    "AxisVar",
    "BuildSpec",
    "Cache",
    "Cause",
    "Clock",
    "Correctness",
    "DType",
    "Definition",
    "Environment",
    "Estimate",
    "Evaluation",
    "EvaluationStatus",
    "KernelTime",
    "Measurement",
    "Performance",
    "Phase",
    "RandomInput",
    "Record",
    "SafetensorsInput",
    "ScalarInput",
    "Settings",
    "Solution",
    "SourceFile",
    "SupportedLanguages",
    "TensorSpec",
    "Trace",
    "Workload",
]
