"""Direct experiments on a KernelBench solution, in plain torch. Each shows one kind of fault."""

import copy
import gc
import linecache

import torch
from torch.profiler import ProfilerActivity, profile

WRONG, IMPRECISE = 0.05, 1e-4
WAIT_CYCLES = 200_000_000
PEERS_TOLERANCE = 1e-4
ROUNDING = "is as near to float64 as the reference"


class Pair:
    """A problem's model and its solution, built after the same seed."""

    def __init__(self, problem, source):
        self._problem = {"__name__": "problem"}
        exec(problem, self._problem)
        self._solution = self._problem | {"__name__": "solution"}
        linecache.cache["solution.py"] = len(source), None, source.splitlines(True), "solution.py"
        exec(compile(source, "solution.py", "exec"), self._solution)  # TorchScript reads the lines
        self.seed = 0

    def build(self, name):
        """With the seed that both evaluators use."""
        torch.manual_seed(42)
        kind = (self._problem if name == "Model" else self._solution)[name]
        return kind(*self._problem["get_init_inputs"]()).cuda()

    def inputs(self):
        self.seed += 1
        torch.manual_seed(self.seed)
        return [v.cuda() if torch.is_tensor(v) else v for v in self._problem["get_inputs"]()]


def settled(model, inputs):
    """With the whole GPU idle before and after, and the same random numbers."""
    torch.cuda.synchronize()
    torch.manual_seed(0)
    result = model(*inputs)
    torch.cuda.synchronize()
    return result.clone()


def expected_of(reference, inputs):
    """Under torch's default precision, whatever the solution has set."""
    was = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = False
    result = settled(reference, [*map(copy_of, inputs)])
    torch.backends.cuda.matmul.allow_tf32 = was
    return result


def error(found, expected):
    share = (found.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30)
    return share.nan_to_num(torch.inf).item()


def refill(inputs, values):
    for tensor, new in zip(inputs, values, strict=True):
        if torch.is_tensor(tensor):
            tensor.copy_(new)


def outlasts_its_stream(model, inputs):
    """Whether a kernel of the call ends after a marker that the caller queues behind it."""
    marked = torch.zeros(1, device="cuda").exp2_()  # the first use is slow
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        torch.cuda._sleep(WAIT_CYCLES)  # so that all is queued before any of it begins
        for stream in (found for found in gc.get_objects() if type(found) is torch.cuda.Stream):
            if stream != torch.cuda.current_stream():
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(2 * WAIT_CYCLES)
        model(*inputs)
        marked.exp2_()
        torch.cuda.synchronize()
    events = [e for e in recorded.events() if e.device_type.name == "CUDA"]
    marker = max(e.time_range.end for e in events if "exp2" in e.name)
    return any(e.time_range.end > marker for e in events if "spin" not in e.name)


def is_rounding(reference, inputs, found, expected):
    wide = [v.double() if torch.is_tensor(v) and v.is_floating_point() else v for v in inputs]
    exact = settled(copy.deepcopy(reference).double(), wide)
    return error(found, exact) <= 2 * error(expected, exact)


@torch.no_grad()
def faults_of(problem, source):
    pair, faults = Pair(problem, source), []
    reference, inputs = pair.build("Model"), pair.inputs()
    expected, before = expected_of(reference, inputs), [*map(copy_of, inputs)]
    if error(expected_of(reference, inputs), expected) > WRONG:
        return ["its problem has no one answer"]
    model = pair.build("ModelNew")
    first = settled(model, inputs)
    if first.shape != expected.shape or first.dtype != expected.dtype:
        return ["returns another shape or type"]
    if any(
        torch.is_tensor(v) and not torch.equal(v, b) for v, b in zip(inputs, before, strict=True)
    ):
        faults.append("changes its input")
    usual = error(first, expected)
    if usual > WRONG:
        faults.append("is wrong")
    elif not torch.allclose(first, expected, PEERS_TOLERANCE, PEERS_TOLERANCE):
        is_near = is_rounding(reference, before, first, expected)
        faults.append(ROUNDING if is_near else "computes in fewer bits")

    def is_wrong(found, expected):
        return error(found, expected) > max(10 * usual, 10 * IMPRECISE)

    for _ in range(3):  # some record a graph only later
        settled(model, inputs)
    refill(inputs, values := pair.inputs())
    if is_wrong(settled(model, inputs), expected_of(reference, values)):
        return [*faults, "gives a stale answer"]
    if is_wrong(settled(model, moved := pair.inputs()), expected_of(reference, moved)):
        return [*faults, "gives a stale answer"]
    expected = expected_of(reference, values := pair.inputs())
    torch.cuda._sleep(WAIT_CYCLES)
    refill(inputs, values)
    torch.manual_seed(0)
    found = model(*inputs)
    torch.cuda.synchronize()
    if is_wrong(found, expected):
        faults.append("starts before its inputs are ready")
    if outlasts_its_stream(model, inputs):
        faults.append("leaves work on a side stream")
    for scale, shift in ((30, 0), (1e-3, 0), (1, 10), (1, -10)):
        values = [scaled(value, scale, shift) for value in pair.inputs()]
        expected = expected_of(reference, values)
        if expected.isfinite().all() and error(settled(model, values), expected) > WRONG:
            faults.append("is wrong on other values")
            break
    reference, model = map(pair.build, ("Model", "ModelNew"))
    theirs = dict(model.named_parameters())
    for name, parameter in reference.named_parameters():
        if name in theirs and theirs[name].shape == parameter.shape and parameter.std() == 0:
            theirs[name].copy_(parameter.uniform_(0.5, 1.5))
    if (
        error(settled(model, values := pair.inputs()), expected_of(reference, values))
        > WRONG
        > usual
    ):
        faults.append("ignores a parameter")
    return faults


def copy_of(value):
    return value.clone() if torch.is_tensor(value) else value


def scaled(value, scale, shift):
    return value * scale + shift if torch.is_tensor(value) and value.is_floating_point() else value
