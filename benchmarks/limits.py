"""The speed of light against work that is known to reach it, evaluated as any solution is.

    python benchmarks/limits.py

Exits 1 if a target is missed.
"""

import sys

from targets import report

import kernelgauge as kg

COPY = "def run(x): return x.clone()"
SUM = "def run(x): return x.sum(1)"
PRODUCT = "def run(a, b): return a @ b.T"
# name: the reference, which is also the solution; its tensors; the sizes
CASES = {
    "copy": (COPY, {"x": "n", "y": "n"}, [{"n": 1 << 27}, {"n": 1 << 28}]),
    # Only reads, so it comes nearest to the time that is called impossible.
    "sum": (SUM, {"x": "m n", "y": "m"}, [{"m": 1 << p, "n": 4096} for p in (11, 12, 13, 14, 16)]),
    "GEMM": (
        PRODUCT,
        {"a": "m k", "b": "n k", "c": "m n"},
        [{"m": 8192, "n": 8192, "k": 8192}, {"m": 4096, "n": 14336, "k": 4096}],
    ),
}


def dataset():
    made = kg.TraceSet()
    for name, (source, shapes, sizes) in CASES.items():
        *inputs, output = [
            (n, {"shape": s.split(), "dtype": "bfloat16"}) for n, s in shapes.items()
        ]
        made.definitions[name] = kg.Definition(
            name=name,
            op_type="limits",
            axes={axis: kg.AxisVar() for axis in sizes[0]},
            inputs=dict(inputs),
            outputs=dict([output]),
            reference=source,
        )
        spec = {"language": "python", "target_hardware": ["cuda"], "entry_point": "main.py::run"}
        sources = [{"path": "main.py", "content": source}]
        made.solutions[name] = [
            kg.Solution(name=name, definition=name, author="torch", spec=spec, sources=sources)
        ]
        made.workloads[name] = [
            kg.Trace(definition=name, workload=kg.Workload(uuid=str(axes), axes=axes))
            for axes in sizes
        ]
    return made


def main():
    with kg.Benchmark(dataset(), kg.BenchmarkConfig(devices=["cuda:0"])) as benchmark:
        results = benchmark.run_all(dump_traces=False)
    targets = {}
    for name, (_, _, sizes) in CASES.items():
        limits = []
        for trace in results.traces.get(name, ()):
            evaluation = trace.evaluation
            limit = evaluation.kernelgauge.limit
            limits.append(limit)
            print(
                f"{name} {trace.workload.axes} on {evaluation.environment.hardware}: "
                f"{evaluation.performance.latency_ms * 1e3:.1f} us, {limit.share:.1%} of the "
                f"{limit.bound} limit ({limit.bytes_per_s / 1e12:.2f} TB/s, "
                f"{limit.flops_per_s / 1e12:.0f} TFLOP/s, launch {limit.launch_ms * 1e3:.2f} us)"
            )
        plausible = [not limit.implausible for limit in limits]
        targets[f"no {name} is called implausible"] = sum(plausible) == len(sizes)
        if name != "sum":
            within = [0.85 <= limit.share <= 1.05 for limit in limits]
            targets[f"a large {name} reads 85% to 105% of its limit"] = sum(within) == len(sizes)
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
