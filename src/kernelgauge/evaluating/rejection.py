"""A verdict against a solution, and the FlashInfer-Trace status that stands for it."""

from kernelgauge.formats import Cause, EvaluationStatus, Phase

_STATUSES: dict[Cause, EvaluationStatus] = {
    "build_error": EvaluationStatus.COMPILE_ERROR,
    "timeout": EvaluationStatus.TIMEOUT,
    "wrong_return": EvaluationStatus.INCORRECT_SHAPE,
    "wrong_shape": EvaluationStatus.INCORRECT_SHAPE,
    "wrong_dtype": EvaluationStatus.INCORRECT_DTYPE,
    "wrong_values": EvaluationStatus.INCORRECT_NUMERICAL,
}
_LEAVE_PROCESS_SOUND = {
    *("wrong_return", "wrong_shape", "wrong_dtype", "wrong_values", "exception"),
    *("no_backward", "library_kernels"),
}
_WRONG_WORK = {"wrong_values", "out_of_bounds", "changed_input", "unjoined_work", "library_kernels"}
_LONGEST_REASON = 600


class Rejection(Exception):
    def __init__(self, cause: Cause, reason: str) -> None:
        line = " ".join(reason[:_LONGEST_REASON].split())
        super().__init__(line.encode(errors="replace").decode())
        self.cause = cause
        self.phase: Phase = "build"

    def copy(self, reason: str | None = None) -> "Rejection":
        """Without the traceback, whose frames would keep their tensors alive."""
        copy = Rejection(self.cause, reason or str(self))
        copy.phase = self.phase
        return copy

    @property
    def status(self) -> EvaluationStatus:
        return _STATUSES.get(self.cause, EvaluationStatus.RUNTIME_ERROR)

    @property
    def spoils_process(self) -> bool:
        """Whether the solution's next workload needs a new process."""
        return self.cause not in _LEAVE_PROCESS_SOUND

    @property
    def may_be_inherited(self) -> bool:
        """Whether an earlier solution in its process could be the cause.

        Wrong work after right calls is the solution's own. A second trial would only give a rare
        fault, such as a race, the chance not to show.
        """
        return self.phase in ("build", "first call") or self.cause not in _WRONG_WORK
