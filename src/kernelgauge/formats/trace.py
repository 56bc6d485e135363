"""A Trace: a workload alone, or a workload with one solution's evaluation."""

from enum import Enum
from typing import Any

from pydantic import Field, field_validator, model_validator

from kernelgauge.formats.base import Model, Text
from kernelgauge.formats.record import Record
from kernelgauge.formats.workload import Workload


class EvaluationStatus(str, Enum):
    PASSED = "PASSED"
    INCORRECT_SHAPE = "INCORRECT_SHAPE"
    INCORRECT_NUMERICAL = "INCORRECT_NUMERICAL"
    INCORRECT_DTYPE = "INCORRECT_DTYPE"
    RUNTIME_ERROR = "RUNTIME_ERROR"
    COMPILE_ERROR = "COMPILE_ERROR"
    TIMEOUT = "TIMEOUT"


class Correctness(Model):
    max_relative_error: float = 0.0
    max_absolute_error: float = 0.0
    extra: dict[str, Any] | None = None

    @field_validator("max_relative_error", "max_absolute_error")
    @classmethod
    def _not_negative(cls, error: float) -> float:
        if error < 0:
            raise ValueError('should be zero or more, or "NaN"')
        return error


class Performance(Model):
    latency_ms: float = Field(default=0.0, ge=0)
    reference_latency_ms: float = Field(default=0.0, ge=0)
    speedup_factor: float = Field(default=0.0, ge=0)


class Environment(Model):
    hardware: Text
    libs: dict[str, str] = {}


class Evaluation(Model):
    status: EvaluationStatus
    environment: Environment
    timestamp: Text
    log: str = ""
    correctness: Correctness | None = None
    performance: Performance | None = None
    kernelgauge: Record | None = None
    """None in results that FlashInfer-Bench wrote."""

    @model_validator(mode="after")
    def _fits_status(self) -> "Evaluation":
        passed = self.status is EvaluationStatus.PASSED
        compared = passed or self.status is EvaluationStatus.INCORRECT_NUMERICAL
        for field, wanted in (("correctness", compared), ("performance", passed)):
            if (getattr(self, field) is not None) != wanted:
                remedy = "add it" if wanted else "set it to null"
                raise ValueError(f"{field} does not fit status {self.status.value}; {remedy}")
        return self


class Trace(Model):
    definition: Text
    workload: Workload
    solution: str | None = None
    evaluation: Evaluation | None = None

    def is_workload_trace(self) -> bool:
        return self.solution is None and self.evaluation is None

    def is_successful(self) -> bool:
        return self.evaluation is not None and self.evaluation.status is EvaluationStatus.PASSED
