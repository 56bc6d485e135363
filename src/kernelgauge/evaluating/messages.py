"""What the coordinator, the judge and a candidate say to each other: plain data, as JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from kernelgauge.formats import (
    Cache,
    Cause,
    Definition,
    DType,
    Environment,
    Evaluation,
    Settings,
    Solution,
    Trace,
    Workload,
)
from kernelgauge.formats.definition import call_bytes
from kernelgauge.formats.ownership import Owner
from kernelgauge.formats.provenance import BuildPath, Provenance
from kernelgauge.timing.sampling import Sample

Shapes = dict[str, list[int]]
"""One call's, for the outputs whose size depends on the data."""


class Message(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class FindDevices(Message):
    names: list[str] | None
    """Such as "cuda" or "cpu:1". None asks for the default."""


class Devices(Message):
    visible: dict[str, str] = {}
    """By each device's name, the value of the variable that selects it."""
    problem: str | None = None


class Sandbox(Message):
    """What one solution's processes are held to."""

    solution_hash: str
    hidden: list[Path]
    """Unreadable even where they lie among what Python and the compilers need."""
    memory_bytes: int
    disk_bytes: int
    processes: int


class Fork(Message):
    """To the fork server."""

    role: str
    environment: Mapping[str, str]
    sandbox: Sandbox | None


class DryRun(Message):
    definition: Definition
    workloads: list[Workload]
    root: Path | None
    gpu: dict[str, int | str]


class Compile(Message):
    solution: Solution
    target: str
    limit_s: float
    build: BuildPath = "fast"
    dry_run: DryRun | None = None
    """For a Python solution, which compiles as it runs."""
    sandbox: Sandbox | None = None
    is_urgent: bool = False
    """No other solution can be timed meanwhile, so it need not give way to other processes."""


class Compiled(Message):
    """With no field set, the library is in the build cache."""

    failure: tuple[Cause, str] | None = None
    log: str = ""
    unavailable: str | None = None


class Derive(Message):
    name: str
    source: str
    files: dict[str, str] = {}
    """The neighbours that it imports."""
    sizes: list[dict[str, str]] = [{}]
    """Each of these overrides keywords of every case, with values as a user types them."""
    workloads: list[Workload] = []
    """Those of a task, whose tensors are wanted."""
    is_model: bool = False
    """A KernelBench problem, whose tensors are found without a device."""


class Derived(Message):
    """An empty one starts the time limit, and is followed by another."""

    definitions: list[Definition] = []
    workloads: list[Trace] = []
    faults: dict[str, str] = {}
    """By uuid, why a task's workload has no definition. The others have theirs, in order."""
    imports: dict[str, str] = {}
    """The hash of each file of the user's that it loaded from elsewhere, by path."""
    problem: str | None = None


class Gradients(Message):
    """Which gradients a training step takes and gives."""

    definition: Definition
    """Of the forward pass."""
    inputs: list[str]
    outputs: list[str]
    tracked_updates: list[str] = []
    """Updated inputs whose later uses would send gradients back. A step has no such uses."""
    parameters: dict[str, tuple[DType, list[int]]]
    """A KernelBench model's, with their types and shapes."""


class Job(Message):
    """One solution to evaluate on one workload."""

    definition: Definition
    workload: Workload
    solution: Solution
    settings: Settings
    definition_hash: str
    workload_hash: str
    solution_hash: str
    seed: int
    run: str
    """Differs from run to run, so that no process that ran a solution lasts into the next."""
    session: str | None = None
    """Runs that have the same one may share a process nonetheless, as one run's solutions do."""
    root: Path | None
    isolated: bool = False
    sandbox: Sandbox | None = None
    compile_anyway: bool = False
    """Find its compile errors even where it can't run."""
    gradients: Gradients | None = None
    """Set in the job that a judge makes for the backward pass, whose definition is the step's."""

    @property
    def size_bytes(self) -> int:
        return call_bytes(self.definition, self.workload.axes)

    @property
    def key(self) -> str:
        return str([self.run, self.definition.name, self.solution.name, self.workload.uuid])

    @property
    def reference_key(self) -> tuple[object, ...]:
        workload = (self.workload.uuid, self.workload_hash, self.seed)
        step = self.gradients and (*self.gradients.outputs, *self.gradients.parameters)
        return (self.definition.name, self.definition_hash, *workload, self.settings, step)


class Start(Message):
    """Coordinator to judge, before any Assignment."""

    spares: int
    """How many processes to begin at once, for solutions that will each need their own."""


class Assignment(Message):
    """Coordinator to judge: a job, and what the scheduler and the worker know beside it."""

    job: Job
    compiled: Compiled | None = None
    keep_reference: bool = False
    """Later jobs have the same workload, so its reference data is worth keeping."""
    batches_ahead: int = 0
    """How many more solutions this judge can expect to load."""
    expect_more: bool = False
    """Another run will follow this last job, so a process should be ready for it."""
    only_prepares: bool = False
    """Make the workload's reference data, for when the job comes again."""
    is_continued: bool = False
    """The solution's next workload follows at once."""
    was_parked: bool = False
    """If its parked process is gone, it starts again and is not parked a second time."""
    unsound_variants: list[str] = []
    """Hard inputs on which the reference has ended or hung a judge."""


class Hello(Message):
    """Judge to coordinator, once."""

    environment: Environment
    architecture: str | None
    """The GPU's, or None on the CPU."""
    gpu: dict[str, int | str] = {}
    """Its properties, as torch names them."""
    budget_bytes: int
    """How much of the device's memory the judge spends on inputs and expected outputs."""


class Report(Message):
    """Judge to coordinator: the stage that it enters, or the end of a job."""

    stage: Literal["waiting", "reference", "solution", "done"] = "done"
    variant: str | None = None
    """The hard inputs that the reference is now given."""
    limit_s: float | None = None
    """How long it may take on them."""
    hello: Hello | None = None
    evaluation: Evaluation | None = None
    skipped: str | None = None
    """Why there is no verdict: a fault of the reference, the workload or the machine."""
    spent: bool = False
    """The judge can't go on, and must be replaced."""
    has_hung: bool = False
    """The reference did not finish, so larger workloads will be skipped."""
    resend: bool = False
    """The job was not begun; the next judge gets it."""
    is_parked: bool = False
    """The job's solution is compiling. It goes on when the same judge gets the job again."""
    compiling: list[str] = []
    """The keys of all parked jobs that have no use for the GPU yet."""
    seconds: dict[str, float] = {}
    """The job's time in the judge, by stage."""
    replaced: str | None = None
    """What an earlier solution had left in its process, so that this one needed a new process."""


class Share(Message):
    """Judge to candidate, before any Order."""

    arena: str


class Build(Message):
    definition: Definition
    solution: Solution
    settings: Settings


class Open(Message):
    axes: dict[str, int]
    scalars: dict[str, bool | int | float]
    definition: Definition | None = None
    """With this workload's tensors, where each has its own."""
    training: tuple[Definition, Gradients] | None = None
    """The calls are training steps, as this definition has them."""


class Loan(NamedTuple):
    """Where a returned output lies, so that the judge can read it there."""

    handle: str
    """Of an allocation in the candidate's process. It is empty for the call's own buffer."""
    offset: int


class Run(Message):
    """Make one call for each of `calls` buffers of the arena, from number `slot` on."""

    slot: int
    calls: int
    timed: bool
    is_first: bool = False
    """The workload's first call, which is neither gated nor timed."""
    moves: bool = False
    low_memory: bool = False
    """There is no memory for a second buffer."""
    guards_allocations: bool = False
    """On the last of the calls, which is then not timed."""
    measures_memory: bool = False
    gated: bool = True
    seeds: list[int] = []
    """Torch's, before each call, where the reference draws random numbers."""
    is_live: bool = False
    """Call the model that `VaryParameters` built."""
    in_slots: bool = False
    """Call on the arena's own buffers, and not on a copy."""
    is_held: bool = False
    """Likewise, but queue the call for the judge to start and time. There is at most one."""
    watched: dict[str, list[Loan]] = {}
    """By output, the places from which the judge can take it without a copy."""


class VaryParameters(Message):
    """Build a KernelBench solution again, with other values for the problem's constants."""

    constants: dict[str, tuple[float, tuple[int, ...], bool]]
    seed: int
    buffers: list[str]
    """Those that the problem's model updates."""


class Order(Message):
    """Judge to candidate. It replies to each run until one fails, and once to other orders."""

    build: Build | None = None
    open: Open | None = None
    """Comes with a workload's first run."""
    runs: list[Run] = []
    unload: bool = False
    vary_parameters: VaryParameters | None = None
    try_backward: Gradients | None = None


class Ready(Message):
    """A process's first message, before it has loaded any solution or reference."""

    pid: int


class Reply(Message):
    """Candidate to judge. Nothing in it can make a wrong output pass."""

    failure: tuple[Cause, str] | None = None
    unavailable: str | None = None
    samples: list[Sample] = []
    cache: Cache = "warm"
    warnings: list[str] = []
    provenance: Provenance | None = None
    shapes: list[Shapes] = []
    unguarded: Literal["compiled", "large"] | None = None
    """Why tensors that the solution allocated got no guard band."""
    was_placed: bool = False
    """Tensors that it would have left on the CPU were put on the GPU."""
    leftover: str | None = None
    """After `unload`, how the process differs from a new one."""
    unmatched: list[str] = []
    """A KernelBench problem's weights that the solution has neither by name nor by value."""
    varied: list[str] = []
    updated: list[str] = []
    """The constants that `VaryParameters` changed, and the buffers that the solution updates."""
    peak_bytes: int | None = None
    owners: dict[str, Owner] | None = None
    """After the final checks, by each kernel's name. None if launches could not be watched."""
    differentiable: list[str] = []
    parameters: list[str] = []
    """After `try_backward`, the outputs that have a backward, and the parameters that it holds."""
    no_backward: str | None = None
    """Why none has."""
    loans: dict[str, Loan] = {}
    """After a held call, the places of the returned outputs that can be lent."""
    has_copied: bool = False
    has_converted: bool = False
    """Whether it copied one to its buffer, and whether one needed more than that."""
    orders: Shapes = {}
    """How the axes of each permuted one lie in memory, outermost first."""
