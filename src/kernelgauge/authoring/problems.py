"""A problem that comes with a request, in the place of a dataset's definition."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from kernelgauge.authoring.references import Reference
from kernelgauge.authoring.sizes import Sizes, combinations
from kernelgauge.dataset import gpu_mode
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.formats import Definition, Trace, Workload, spellings


class Problem(BaseModel):
    """A reference file or a KernelBench problem as text, or else a definition with workloads."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(default="problem", min_length=1, max_length=200)
    reference: str | None = None
    files: dict[str, str] = {}
    """The neighbours that the reference imports, by their paths."""
    definition: Definition | None = None
    workloads: list[Workload] = []

    @field_validator("definition", mode="before")
    @classmethod
    def _in_any_spelling(cls, definition: Any) -> Any:
        return spellings.definition(definition) if isinstance(definition, dict) else definition

    @field_validator("workloads", mode="before")
    @classmethod
    def _bare_or_in_traces(cls, listed: Any) -> Any:
        def bare(entry: Any) -> Any:
            entry = entry.get("workload", entry) if isinstance(entry, dict) else entry
            return spellings.workload(entry) if isinstance(entry, dict) else entry

        return [*map(bare, listed)] if isinstance(listed, list) else listed

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> "Problem":
        has_text, has_definition = bool(self.reference), self.definition is not None
        if has_text == has_definition or has_definition != bool(self.workloads):
            raise ValueError("give either reference, or definition and workloads")
        if len({workload.uuid for workload in self.workloads}) < len(self.workloads):
            raise ValueError("two workloads have the same uuid; give each its own")
        if self.definition:
            self.name = self.definition.name
        return self

    @classmethod
    def of(cls, reference: Reference, sizes: Sizes) -> tuple["Problem", Sizes]:
        """With the sizes that are still to be applied to it."""
        if task := reference.task:
            changed = gpu_mode.with_values(task, combinations(sizes)) if sizes else task
            definition, workloads = gpu_mode.problem_of(changed)
            return cls(definition=definition, workloads=workloads), {}
        return cls(
            name=reference.name, reference=reference.source, files={**reference.files}
        ), sizes

    def as_reference(self) -> Reference | None:
        if self.reference is None:
            return None
        return Reference(self.name, self.name, self.reference, self.files)

    def as_dataset(self) -> TraceSet:
        """Empty for a reference, whose definitions are found by running it."""
        if self.definition is None:
            return TraceSet()
        traces = [Trace(definition=self.name, workload=workload) for workload in self.workloads]
        return TraceSet(None, {self.name: self.definition}, {}, {self.name: traces})
