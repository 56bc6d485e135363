"""KernelBench's evaluator, from a checkout of it. As a program, it evaluates one solution."""

import importlib
import json
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock


def peer_evaluator(checkout):
    """Without its package's clients for language models, which it does not use."""
    sys.modules |= {name: mock.MagicMock() for name in ("dotenv", "openai", "litellm")}
    package = sys.modules["kernelbench"] = types.ModuleType("kernelbench")
    package.__path__ = [str(Path(checkout, "src/kernelbench"))]
    return importlib.import_module("kernelbench.eval")


def peer_result(checkout, problem, source, **options):
    """With the settings of its scripts/eval_from_generations.py."""
    settings = {"num_correct_trials": 5, "num_perf_trials": 100, "measure_performance": True}
    return peer_evaluator(checkout).eval_kernel_against_ref(problem, source, **settings | options)


def peer_outcome(checkout, problem, source, **options):
    """From a new process, as that script has for each solution: "passed", or why not."""
    order = json.dumps({"checkout": str(checkout), "problem": problem, "source": source} | options)
    done = subprocess.run(
        [sys.executable, __file__], input=order, capture_output=True, text=True, check=False
    )
    return (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2][:200]


if __name__ == "__main__":
    result = peer_result(**json.load(sys.stdin))
    print("\npassed" if result and result.correctness else f"\n{result and result.metadata}")
