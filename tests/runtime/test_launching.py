"""`trace` and `apply` on real processes, laid out and started as programs are."""

import re
import sys
from pathlib import Path

import pytest
import torch
from runtime.captured import plus, stand_in

from kernelgauge.cli.main import main

TRAIN = """
import sys, torch

def twice(x):
    return x + x

class Square(torch.nn.Module):
    def forward(self, x):
        return x * x

def work(rank=0):
    print(twice(torch.ones(2)), Square()(torch.ones(2)), file=sys.stderr)

if __name__ == "__main__":
    torch.multiprocessing.spawn(work) if "spawn" in sys.argv else work()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return lambda command, words: main([*command.split(), "--", sys.executable, *words.split()])


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("train", "app.py"),
        ("train", "train.py spawn"),
        ("package.train", "-m package.train"),
        ("package.train", "-m package.train spawn"),
    ],
)
def test_targets_are_found_wherever_torch_is_first_imported(run, told, module, words):
    Path("package").mkdir()
    Path("package/__init__.py").write_text("import torch")
    Path("app.py").write_text("from train import work\nwork()")
    for file in ("train.py", "package/train.py"):
        Path(file).write_text(TRAIN)
    run(f"trace set --target {module}:twice --target {module}:Square", words)
    assert told[0].count("1 calls captured") == 2, told[0]
    stand_in(Path("set"), plus(100))
    run("apply set", words)
    assert "tensor([102., 102.]) tensor([101., 101.])" in told[1]


COMPILED_LLAMA = """
import sys, torch
sys.path.append({!r})
import families
torch.set_grad_enabled(False)
torch.manual_seed(0)
run = families.llama()
torch.save(run(torch.compile(run.model, backend="aot_eager", fullgraph=True, dynamic=False)), sys.argv[1])
"""


def test_a_library_is_traced_on_the_branches_that_it_takes_when_compiled(run, told):
    pytest.importorskip("transformers")
    Path("app.py").write_text(COMPILED_LLAMA.format(str(Path(__file__).parent)))
    run("trace set --target transformers.models.llama.modeling_llama:LlamaAttention", "app.py eager.pt")  # fmt: skip
    stand_in(Path("set"))
    run("apply set", "app.py applied.pt")
    torch.testing.assert_close(torch.load("applied.pt"), torch.load("eager.pt"))
    counts = re.findall(r"(\d+) of (\d+) calls got a kernel", told[1])
    assert counts and all(hits == calls for hits, calls in counts), told[1]
    assert sum(int(hits) for hits, _ in counts) == 8 and "Error" not in "".join(told)
