"""A kernel's files import each other in the ordinary way, and no other code sees them."""

import sys

import pytest
import torch
from dialects import write
from making import definition

import kernelgauge as kg
from kernelgauge.authoring.packing import solution_from

TWO = "TWO = 2"
WAYS = {
    "module": ("import helper\nTWO = helper.TWO", {"helper.py": TWO}),
    "in_a_call": ("def get():\n    from helper import TWO\n    return TWO\nTWO = get()", {"helper.py": TWO}),
    "package": ("import ops.deep.inner\nTWO = ops.deep.inner.TWO + ops.ZERO", {"ops/__init__.py": "ZERO = 0", "ops/deep/inner.py": "from helper import *", "helper.py": TWO}),
    "renamed": ("import ops.inner as found\nTWO = found.TWO", {"ops/inner.py": "from beside import TWO", "ops/beside.py": TWO}),
    "one_copy": ("import helper\nfrom . import helper as same\nhelper.TWO = 2\nTWO = same.TWO", {"helper.py": "TWO = 0"}),
    "by_name": ("from ops import TWO", {"ops/__init__.py": "import importlib\nTWO = importlib.import_module('ops.' + 'inner').TWO", "ops/inner.py": TWO}),
    "hides_a_package": ("from yaml import TWO", {"yaml.py": TWO}),
    "hides_no_library": ("import math, torch\nTWO = math.floor(torch.tensor(2.5))", {"math.py": "1 / 0", "torch.py": "1 / 0"}),
    "wraps_its_namesake": ("from yaml import TWO", {"yaml.py": "import yaml\nTWO = yaml.safe_load('2')"}),
    "in_a_package_is_no_neighbour": ("from ops.inner import TWO", {"ops/__init__.py": "", "ops/inner.py": "import yaml\nTWO = yaml.safe_load('2')", "ops/yaml.py": "1 / 0"}),
}  # fmt: skip


def built(folder, source, files, name="k.py"):
    write(folder, {name: f"{source}\ndef run(x): return x * TWO", **files})
    return kg.build(definition(), solution_from(folder / name, definition="double"))


@pytest.mark.parametrize("way", WAYS)
def test_neighbours_are_found(tmp_path, way):
    assert built(tmp_path, *WAYS[way])(torch.ones(1)) == 2
    assert not {"helper", "ops"} & sys.modules.keys()


def test_two_kernels_keep_their_own_neighbours(tmp_path):
    source = "from helper import TWO"
    kernels = [
        built(tmp_path / f"{n}", source, {"helper.py": f"TWO = {n}"}, "k.v2.py") for n in (2, 3)
    ]
    assert [kernel(torch.ones(1)) for kernel in kernels] == [2, 3]


def test_an_importable_package_is_used_in_place_while_it_is_the_same(tmp_path, monkeypatch):
    reads = "import pathlib\nTWO = int(pathlib.Path(__file__).with_name('two.txt').read_text())"
    monkeypatch.syspath_prepend(tmp_path / "installed")
    files = {"with_data/__init__.py": reads, "with_data/two.txt": "2"}
    try:
        assert built(tmp_path / "installed", "from with_data import TWO", files)(torch.ones(1)) == 2
        fork = built(
            tmp_path / "fork", "from with_data import TWO", {"with_data/__init__.py": "TWO = 3"}
        )
        assert fork(torch.ones(1)) == 3
    finally:
        sys.modules.pop("with_data", None)
