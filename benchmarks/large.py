"""A workload that takes a third of the GPU's memory still gets its verdicts.

    python benchmarks/large.py

The host needs two thirds of the GPU's memory free, for the expected outputs.
"""

import subprocess
import sys
import time

from targets import report

import kernelgauge as kg

WIDTH = 16384
SOURCES = {
    "right": "def run(x): return x * 2.0000002",
    "wrong": "def run(x):\n    y = x + x\n    y[-1, -1] += 1\n    return y",
}


def solution(name, source):
    spec = {"language": "python", "target_hardware": ["cuda"], "entry_point": "main.py::run"}
    sources = [{"path": "main.py", "content": source}]
    return kg.Solution(name=name, definition="double", author="me", spec=spec, sources=sources)


def main():
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    total_bytes = int(subprocess.check_output(query)) << 20
    rows = -(-total_bytes // (3 * 2 * WIDTH * 4))
    spec = {"shape": ["rows", "width"], "dtype": "float32"}
    definition = kg.Definition(
        name="double",
        op_type="elementwise",
        axes={"rows": kg.AxisVar(), "width": kg.AxisConst(value=WIDTH)},
        inputs={"x": spec},
        outputs={"y": spec},
        reference="def run(x): return x * 2",
    )
    dataset = kg.TraceSet(
        definitions={"double": definition},
        solutions={"double": [solution(*item) for item in SOURCES.items()]},
    )
    workload = kg.Workload(uuid="third", axes={"rows": rows})
    dataset.add_workload_traces([kg.Trace(definition="double", workload=workload)])
    started = time.perf_counter()
    with kg.Benchmark(dataset, kg.BenchmarkConfig(devices=["cuda:0"])) as benchmark:
        traces = benchmark.run_all(dump_traces=False).traces.get("double", [])
    print(f"{2 * rows * WIDTH * 4 / 1e9:.1f} GB of tensors: {time.perf_counter() - started:.0f} s")
    for trace in traces:
        record = trace.evaluation.kernelgauge
        print(
            f"{trace.solution}: {record.checked_calls} calls; {record.reason or record.measurement}"
        )
    verdicts = {trace.solution: trace.evaluation.status for trace in traces}
    return report(
        {"both verdicts": verdicts == {"right": "PASSED", "wrong": "INCORRECT_NUMERICAL"}}
    )


if __name__ == "__main__":
    sys.exit(main())
