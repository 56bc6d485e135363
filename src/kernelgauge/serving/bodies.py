"""What the server and its clients send each other: FlashInfer-Bench's bodies, and more."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import PydanticSerializationError

from kernelgauge.authoring import packing
from kernelgauge.authoring.problems import Problem
from kernelgauge.authoring.sizes import sizes_of
from kernelgauge.errors import suggestion
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.formats import Solution, Workload, spellings
from kernelgauge.formats.base import unwritten

LONGEST_WAIT_S = 3600
MOST_TASK_IDS = 4096
_MOST_WARNINGS = 20

Status = Literal["pending", "running", "completed", "failed", "cancelled"]
Backend = Literal["triton", "cuda"]


def warnings_about(unknown: list[str], known: list[str]) -> list[str]:
    def remedy(name: str) -> str:
        is_setting = "settings" in known and name in BenchmarkConfig.model_fields
        return 'put it in "settings"' if is_setting else suggestion(name, known)

    names = (name[:100] for name in unknown[:_MOST_WARNINGS])
    return [f'the unknown field "{name}" was ignored; {remedy(name)}' for name in names]


class Request(BaseModel):
    model_config = ConfigDict(extra="allow")

    def unknown_fields(self) -> list[str]:
        return [*(self.model_extra or ())]

    def warnings(self) -> list[str]:
        return warnings_about(self.unknown_fields(), [*type(self).model_fields])

    @model_validator(mode="after")
    def _is_unicode(self) -> Any:
        try:
            self.model_dump_json()
        except PydanticSerializationError:
            raise ValueError("holds half of a surrogate pair; send valid Unicode") from None
        return self


class Submission(Request):
    solution: Solution
    workload_uuids: list[str] | None = None
    problem: Problem | None = unwritten(None)
    """Takes the place of the definition that the solution names."""
    sizes: dict[str, list[str]] = unwritten({})
    settings: dict[str, Any] = unwritten({})

    def additions(self) -> list[str]:
        """The fields in use that FlashInfer-Bench's body lacks."""
        return [name for name in ("problem", "sizes", "settings") if getattr(self, name)]

    @field_validator("solution", mode="before")
    @classmethod
    def _in_any_spelling(cls, solution: Any) -> Any:
        if isinstance(solution, str):
            texts = {f"kernel{packing.suffix_of(solution)}": solution}
            return packing.solution_of_texts(texts, "kernel", "problem", None)
        return spellings.solution(solution) if isinstance(solution, dict) else solution

    @field_validator("sizes", mode="before")
    @classmethod
    def _as_typed(cls, sizes: Any) -> Any:
        return sizes_of(sizes)


class TrainersSubmission(Submission):
    """As the store has it. Only a trainer's routes set `backend`."""

    backend: Backend | None = unwritten(None)
    """With it, only a lack of its tools or a fault of the problem is a skip."""


class Receipt(BaseModel):
    task_id: str
    normalized_solution_name: str
    warnings: list[str] = unwritten([])
    applied: list[str] = unwritten([])
    """The submission's additions. An older server drops them in silence, and lists none."""


class Batch(Request):
    task_ids: list[str]
    timeout: float = Field(default=0, allow_inf_nan=False)


class Skipped(BaseModel):
    workload: Workload
    reason: str


class Outcome(BaseModel):
    """A task fails if any of its workloads got no verdict. A wrong kernel has one."""

    traces: list[dict[str, Any]] | None = None
    error: str | None = None
    skipped: list[Skipped] = []


class Task(Outcome):
    task_id: str
    status: Status
    definition: str
    solution: str
