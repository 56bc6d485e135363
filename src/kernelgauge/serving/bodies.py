"""What the server and its clients send each other: FlashInfer-Bench's bodies, and `skipped`."""

from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator, model_validator
from pydantic_core import PydanticSerializationError

from kernelgauge.formats import Solution, Workload, spellings

LONGEST_WAIT_S = 3600
MOST_TASK_IDS = 4096

Status = Literal["pending", "running", "completed", "failed"]


class _Request(BaseModel):
    @model_validator(mode="after")
    def _is_unicode(self) -> Any:
        try:
            self.model_dump_json()
        except PydanticSerializationError:
            raise ValueError("holds half of a surrogate pair; send valid Unicode") from None
        return self


class Submission(_Request):
    solution: Solution
    workload_uuids: list[str] | None = None

    @field_validator("solution", mode="before")
    @classmethod
    def _in_any_spelling(cls, solution: Any) -> Any:
        return spellings.solution(solution) if isinstance(solution, dict) else solution


class Receipt(BaseModel):
    task_id: str
    normalized_solution_name: str


class Batch(_Request):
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
