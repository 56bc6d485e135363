"""Captures calls into a dataset, and makes stand-in kernels win there."""

import making
import torch
from runtime.staging import measurement, result

import kernelgauge as kg
from kernelgauge.dataset.writing import write_solution
from kernelgauge.runtime.capturing.names import plain_name

UNLIKE = "its code, state or arguments are not those that were traced"


def trace(root, run, *targets, mode=torch.no_grad):
    """Returns the lines that `kernelgauge trace` would print."""
    names = [target if isinstance(target, str) else plain_name(target) for target in targets]
    with kg.enable_tracing(root, targets=names) as tracer:
        with mode():
            run()
        tracer.flush()
        return [*tracer.summary()]


def compiled(model, device=None, **options):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(model, backend=backend, fullgraph=True, dynamic=False, **options)


def definitions(root):
    return [*kg.TraceSet.from_path(root).definitions.values()]


def plus(amount):
    """The reference's result and this much, so that a result shows whether the kernel ran."""
    return f"\nplain = run\ndef run(*inputs): return plain(*inputs) + {amount}\n"


def stand_in(root, addition="", on="cpu", compiled_us=50, step_us=None, only="", **record):
    """Each definition's reference, with `addition` below it, wins at 10 us against 100."""

    def timed(us):
        return measurement(us, None if on == "cpu" else us)

    def step(us):
        return {"forward": timed(us / 2), "backward": timed(us / 2)}

    dataset = kg.TraceSet.from_path(root)
    for name, definition in dataset.definitions.items():
        if not name.startswith(only):
            continue
        solution = making.solution(definition.reference + addition, f"{name}_won", name, destination_passing_style=False)  # fmt: skip
        write_solution(root, definition, solution)
        dataset.solutions.setdefault(name, []).append(solution)
        more = {"baseline": {"measurement": timed(compiled_us), "training": step(2 * compiled_us)}} if compiled_us else {}  # fmt: skip
        if step_us:
            gradients = [key for key, spec in definition.inputs.items() if spec.requires_grad]
            more["backward"] = {"gradients": gradients, "checked_calls": 1, "variants": [], "solution": step(step_us), "reference": step(200)}  # fmt: skip
        dataset.add_traces(result(solution, workload=w, of=definition, on=on, **more | record) for w in dataset.workloads[name])  # fmt: skip
    return root


def totals(runtime):
    """The hits, and the misses by reason, of all definitions together."""
    found = {}
    for stats in runtime.stats().values():
        for key, count in {"hits": stats["hits"], **stats["reasons"]}.items():
            found[key] = found.get(key, 0) + count
    return {key: count for key, count in found.items() if count}
