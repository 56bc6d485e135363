"""Does `prove` tell a faster, a slower and a wrong kernel, and keep quiet where there is none?

    python benchmarks/proving.py [--runs 10]

The kernel passes `run` and wins there. Its faults are switched on only in the program, as if they
showed only in a model. Exits 1 if a verdict is wrong.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from targets import report

APP = """import torch

class Swish(torch.nn.Module):
    def forward(self, x):
        return sum(x / (1 + (-x).exp()) / 8 for _ in range(8))

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(256, 256), Swish(), torch.nn.Linear(256, 256))
model, x = model.to(device), torch.randn(128, 256, device=device)
with torch.no_grad():
    for _ in range(100):
        model(x)
"""
KERNEL = """import os, time, torch

FAULT = os.environ.get("FAULT")

def run(x):
    if FAULT == "slow":
        time.sleep(0.002)
    return torch.nn.functional.gelu(x) if FAULT == "wrong" else torch.nn.functional.silu(x)
"""
PROGRAM = ("--", sys.executable, "app.py")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--runs", type=int, default=10, help="of prove without kernels")
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:

        def kernelgauge(*words, fault=""):
            command, variables = [sys.executable, "-m", "kernelgauge", *words], {"FAULT": fault}
            options = {"cwd": folder, "env": os.environ | variables, "text": True}
            done = subprocess.run(command, capture_output=True, check=False, **options)
            assert done.returncode in (0, 1), done.stderr
            return done.stdout

        def prove(fault=""):
            found = json.loads(kernelgauge("prove", "set", "--json", *PROGRAM, fault=fault))
            print(fault or len(found["kernels"]), found["verdict"], found["interval"], flush=True)
            return found

        Path(folder, "app.py").write_text(APP)
        Path(folder, "silu.py").write_text(KERNEL)
        kernelgauge("trace", "set", "--target", "app:Swish", *PROGRAM)
        quiet = [prove()["verdict"] for _ in range(runs)].count("can't tell")
        (definition,) = Path(folder).glob("set/definitions/*/*.json")
        kernelgauge("pack", "silu.py", "--definition", definition.stem, "--output", "set")
        kernelgauge("run", "set")
        right, slow, wrong = map(prove, ("", "slow", "wrong"))
    return report(
        {
            f"with no kernel it can't tell in {quiet} of {runs} runs": quiet >= 0.9 * runs,
            "the kernel is faster": right["verdict"] == "faster" and right["outputs_agree"],
            "the slow one is slower, and named": slow["verdict"] == "slower" and slow["at_fault"],
            "the wrong one is caught, and named": not wrong["outputs_agree"] and wrong["at_fault"],
        }
    )


if __name__ == "__main__":
    sys.exit(main())
