"""A workload that takes a third of the device's memory gets the same verdicts as a small one."""

import pytest
from making import dataset, definition, evaluate, run_at_each_start, solution, workload

ROWS = 4096
BUFFER_BYTES = 2 * ROWS * 64 * 4
SOLUTIONS = {
    "returns": (None, "def run(x): return x * 2.0000002"),
    "fills": (None, "def run(x, y): torch.add(x, x, out=y)"),
    "wrong_at_the_end": ("at [4095, 63]", "def run(x):\n y = x * 2\n y[-1, -1] += 1\n return y"),
    "wrong_later": ("on call 20", "n = []\ndef run(x):\n n.append(1)\n y = x * 2\n y[7, 7] += len(n) == 20\n return y"),
    "swaps_two_inputs": ('changed its input "x"', "def run(x):\n y = x * 2\n x[0, :2] = x[0, :2].flip(0)\n return y"),
    "keeps_an_address": ("final checks", "kept = []\ndef run(x):\n kept.append(x)\n return kept[0] * 2"),
    "clamps": ("hard inputs", "def run(x): return x.clamp(-40, 40) * 2"),
    "keeps_an_answer": ("timing", "kept = []\ndef run(x):\n kept.append(x * 2)\n return kept[0]"),
}  # fmt: skip
# Judges see a device this small, and take this few elements for very many.
SMALL_DEVICE = f"""
    import sys
    if "forkserver" in " ".join(sys.orig_argv):
        from kernelgauge.checking import pieces
        from kernelgauge.backends import cpu, cuda
        from kernelgauge.evaluating.judging import low_memory
        cpu.CpuBackend.free_bytes = cuda.CudaBackend.free_bytes = lambda self: {3 * BUFFER_BYTES}
        pieces.ELEMENTS_AT_ONCE, low_memory._SMALL_BYTES = 100_000, 0
"""


@pytest.fixture(scope="module")
def found(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("low_memory")
    records = [solution(source, name) for name, (_, source) in SOLUTIONS.items()]
    opened = dataset(folder / "data", definition(), workload(rows=ROWS), workload(rows=2), *records)
    with pytest.MonkeyPatch.context() as patch:
        run_at_each_start(SMALL_DEVICE, folder, patch)
        results = evaluate(opened, device)
    return {
        name: [evaluation.kernelgauge for evaluation in group] for name, group in results.items()
    }


@pytest.mark.parametrize("name", SOLUTIONS)
def test_verdict(found, name):
    words, large = SOLUTIONS[name][0], found[name][0]
    assert large.reason is None if words is None else words in large.reason


def test_a_count_within_one_piece_does_not_pass_for_the_whole_outputs(found):
    assert found["wrong_at_the_end"][0].reason.endswith("values wrong in that part of it")
    assert found["wrong_at_the_end"][1].reason.endswith("1 of 128 values wrong")


def test_it_has_few_sets_of_values_and_small_workloads_follow(found):
    large, small = found["returns"]
    assert (large.distinct_inputs, large.checked_calls >= 34) == (4, True)
    assert "no memory to count" in large.limit.note
    assert (small.reason, small.limit.note) == (None, None)
