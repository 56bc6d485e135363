"""What importing the package loads."""

import subprocess
import sys

SCRIPT = """
import sys, kernelgauge
print(*{"torch", "pydantic", "numpy"} & {*sys.modules})
print(kernelgauge.apply("name")(abs)(-1), kernelgauge.TracingConfig() and "torch" in sys.modules)
"""


def test_importing_loads_no_torch_and_neither_does_a_disabled_apply():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["", "1 False"], done.stderr
