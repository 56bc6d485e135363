"""`hotspots`, `trace --top` and `prove`."""

import gc
import json
import multiprocessing
import os
import random
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from runtime.captured import definitions, plus, stand_in, totals, trace

import kernelgauge as kg
from kernelgauge.cli import measured_program
from kernelgauge.cli.main import main
from kernelgauge.runtime.choosing.rows import read_lock
from kernelgauge.runtime.config import Launch
from kernelgauge.runtime.measuring import log, proof, ranking
from kernelgauge.runtime.measuring.observer import kind_of
from kernelgauge.runtime.measuring.profiling import Profiler
from kernelgauge.runtime.measuring.steps import Step
from kernelgauge.runtime.startup import sitecustomize

LAYERS = """
import time, torch

class Wasteful(torch.nn.Module):
    def forward(self, x):
        for _ in range(40):
            x = x.abs().sqrt().square()
        return x

class Waiting(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.004)
        return x.tanh()

class Picky(torch.nn.Module):
    def forward(self, x):
        return x * 2 if x.isnan().any() else x.cos()

def make(*kinds):
    return torch.nn.Sequential(*(kind() for kind in kinds), torch.nn.Linear(64, 64))
"""
APP = """
import sys, torch, layers

device = "cuda" if "cuda" in sys.argv else "cpu"
model = layers.make(*(getattr(layers, word) for word in sys.argv[1:] if word.istitle())).to(device)
if "compile" in sys.argv:
    model = torch.compile(model, backend="eager")
x = torch.randn(256, 64, device=device)

def step():
    return model(x).sum().item()

with torch.no_grad():
    if "graph" in sys.argv:
        model(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(x)
    for _ in range(6):
        graph.replay() if "graph" in sys.argv else step()
"""
SLOW = "\nimport time\nplain = run\ndef run(*inputs): return time.sleep(0.05) or plain(*inputs)\n"


@pytest.fixture
def app(tmp_path, monkeypatch):
    """The folder of a program. Returns a function that runs a command on it, and gives its JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(measured_program, "stop_as_on_ctrl_c", lambda *signals: None)
    Path("layers.py").write_text(LAYERS)
    Path("app.py").write_text(APP)
    yield lambda command, words: main([*command.split(), "--", sys.executable, "app.py", *words.split()])  # fmt: skip
    sys.modules.pop("layers", None)


@pytest.fixture
def forked(monkeypatch, unread):
    """Each run of the program is a fork of this process, which has torch loaded already."""

    def program(words, environment):
        gc.freeze()  # or the search for the model's weights would copy this process's memory
        unread()
        os.environ.update(environment)
        sys.argv = words[1:]
        del sys.modules["layers"]
        sitecustomize._patch(torch)
        runpy.run_path(words[1])

    def run(words, environment, printed):
        printed.touch()
        child = multiprocessing.get_context("fork").Process(target=program, args=(words, environment))  # fmt: skip
        child.start()
        child.join()
        return child.exitcode

    monkeypatch.setattr(measured_program, "_run", run)


def planted(device="cpu", **additions):
    """A dataset in which each of these layers has a winner: its reference, and this below it."""
    layers = __import__("layers")
    kinds = [getattr(layers, name) for name in additions]
    model = layers.make(*kinds).to(device)
    trace(root := Path("set").absolute(), lambda: model(torch.ones(256, 64, device=device)), *kinds)
    for name, addition in additions.items():
        if addition is not None:
            stand_in(root, addition, device, only=name.lower())


def printed(capsys):
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("family", "autocast"),
    [
        *((name, False) for name in ("llama", "gpt2", "bert", "vit", "whisper", "resnet")),
        pytest.param("mixtral", False, marks=pytest.mark.skipif(torch.__version__ < "2.11", reason="transformers then reads the experts' addresses")),
        ("llama", True),
        ("resnet_with_channels_last", True),
    ],
)  # fmt: skip
def test_most_of_a_model_is_captured_and_works_with_stand_ins(tmp_path, family, autocast):
    pytest.importorskip("transformers")
    from runtime import families

    torch.manual_seed(0)
    run, profiler = getattr(families, family)(), Profiler(found := log.Log(rank=0))

    def profiled(*args, **kwargs):
        step = Step(family, None, (run.model, *args), kwargs)
        profiler.note(kind_of(step), step)
        return run.model(*args, **kwargs)

    with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
        expected = run(profiled)
        ranked = ranking.rank(found, lambda work: None)
        assert sum(ranked.uncaptured_ms.values()) < 0.15 * ranked.device_ms, ranked.uncaptured_ms
        assert [line for line in trace(tmp_path, run, *ranked.top(100)) if "can't" in line] == []
        with kg.enable_apply(stand_in(tmp_path)) as runtime:
            torch.testing.assert_close(run(), expected)
    counts = totals(runtime)  # a slice of the token ids may be unaligned
    assert counts.pop("hits") >= 10 and counts in ({}, {"not aligned": 1})


def test_a_compiled_program_has_its_worst_module_traced_and_applied(app, forked, told):
    __import__("layers"), __import__("torch._dynamo")
    assert app("trace set --top 1 --target app:step", "Wasteful Waiting compile") == 0
    assert "layers:Wasteful: 6 calls captured as wasteful_" in told[0]
    assert "app:step: 6 calls can't be captured: it takes no tensor" in told[0]
    assert "--baseline compile" in told[0] and len(definitions("set")) == 1
    stand_in(Path("set"))
    assert app("apply set", "Wasteful Waiting compile") == 0
    assert "6 of 6 calls got a kernel" in told[1]


def test_hotspots_ranks_modules_and_names_what_is_left(app, forked, capsys):
    __import__("layers")
    assert app("hotspots --json", "Wasteful Picky") == 0
    found = printed(capsys)
    first, second = found["rows"]
    assert (first["target"], first["calls"], first["size"]) == ("layers:Wasteful", 6, "[256, 64] float32")  # fmt: skip
    assert 0.5 < first["most_saved"] < first["share"] and first["of_limit"] < 0.5
    assert second["target"] == "torch.nn.modules.linear:Linear"
    [(reason, share)] = found["uncaptured"].items()
    assert reason.startswith("Picky reads a tensor's values")
    assert share == found["uncaptured_share"] == pytest.approx(1 - first["share"] - second["share"])
    assert app("hotspots", "Waiting") == 0
    assert capsys.readouterr().out.startswith("The host is the limit")


def test_hotspots_names_the_nested_tensors_of_a_padded_encoder(app, forked, capsys):
    __import__("layers")
    Path("app.py").write_text(
        "import torch\nfrom torch import nn\ntorch.set_grad_enabled(False)\n"
        "model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)\n"
        "model.eval()(torch.ones(3, 5, 16), src_key_padding_mask=torch.ones(3, 5).triu(3).bool())"
    )
    assert app("hotspots --json", "") == 0
    assert "TransformerEncoderLayer has a tensor that is nested" in str(printed(capsys)["uncaptured"])  # fmt: skip


def test_a_compiled_program_is_ranked_by_its_regions_compiled_times():
    calls = [log.Call(target="m:Model", size="", parent=None, own_ms=1)]
    calls += [log.Call(target=f"m:{name}", size="", parent=0, own_ms=own_ms, compiled_ms=compiled_ms, is_captured=True) for name, own_ms, compiled_ms in (("Norm", 9, 1), ("Product", 5, 4))]  # fmt: skip
    profile = log.Profile(count=10, calls=calls, is_compiled=True)
    ranked = ranking.rank(log.Log(rank=0, profiles={"step": profile}), lambda work: None)
    assert (ranked.top(2), ranked.device_ms) == (["m:Product", "m:Norm"], 60)


@pytest.mark.parametrize(("wrapper_ms", "regions"), [(0, ["m:Attention"]), (0.5, ["m:Linear", "m:Rope"])])  # fmt: skip
def test_a_module_that_only_passes_a_call_on_hides_no_region(wrapper_ms, regions):
    tree = [("Model", None, 0), ("Attention", 0, 1), ("Linear", 1, 6), ("Wrapper", 1, wrapper_ms), ("Rope", 3, 4)]  # fmt: skip
    calls = [log.Call(target=f"m:{name}", size="", parent=parent, own_ms=own_ms, is_captured=True) for name, parent, own_ms in tree]  # fmt: skip
    profile = log.Profile(count=1, calls=calls)
    assert ranking.rank(log.Log(rank=0, profiles={"step": profile}), lambda work: None).top(9) == regions  # fmt: skip


def test_prove_calls_a_slow_kernel_slower(app, forked, capsys):
    planted(Waiting=SLOW)
    assert app("prove set --json --step layers:Waiting", "Waiting") == 1
    found = printed(capsys)
    assert (found["verdict"], found["outputs_agree"], found["steps"]) == ("slower", True, 6)
    assert found["interval"][0] < found["speedup"] < found["interval"][1] < 1
    assert found["at_fault"] == found["kernels"][0]["solutions"] and min(found["peak_bytes"].values()) > 1e6  # fmt: skip


def test_prove_names_a_wrong_kernel_and_locks_the_one_that_helps(app, forked, capsys):
    # The saving must dwarf the milliseconds that a step can wait for a busy core.
    Path("layers.py").write_text(LAYERS.replace("sleep(0.004)", "sleep(0.1)"))
    planted(Waiting="", Wasteful=plus(0.01))
    assert app("prove set --json --lock lock.json", "Wasteful Waiting") == 1
    found = printed(capsys)
    assert (found["outputs_agree"], found["speedup"]) == (False, None)
    assert [name.partition("_")[0] for name in found["at_fault"]] == ["wasteful"]
    assert [row.definition.partition("_")[0] for row in read_lock(Path("lock.json"))] == ["waiting"]
    Path("lock.json").rename("set/apply.lock.json")
    assert app("prove set --rounds 3", "Wasteful Waiting") == 0
    assert capsys.readouterr().out.startswith("the outputs agree")


MIXED_PRECISION = """
import torch, layers
torch.set_grad_enabled(False)
model, x = layers.make(), torch.randn(256, 64)
for _ in range(3):
    layers.step(model, x)
"""
FLOAT_STEP = """
def step(model, x):
    with torch.autocast("cpu"):
        return model(x).float()
"""
ROUNDS_ONCE = "\ndef run(x, weight, bias): return (x @ weight.T + bias + {}).bfloat16()\n"


@pytest.mark.parametrize(("error", "agrees"), [(0, True), (0.1, False)])
def test_a_float32_result_under_autocast_is_held_to_16_bits(app, forked, capsys, error, agrees):
    Path("layers.py").write_text(LAYERS + FLOAT_STEP)
    Path("app.py").write_text(MIXED_PRECISION)
    layers, x = __import__("layers"), torch.ones(256, 64)
    trace(root := Path("set").absolute(), lambda: layers.step(layers.make(), x), torch.nn.Linear)
    stand_in(root, ROUNDS_ONCE.format(error))
    app("prove set --json --rounds 3 --step layers:step", "")
    found = printed(capsys)
    assert found["outputs_agree"] is agrees and found["difference"] > 1e-3


FAILS_LATER = """
import pathlib
with open("runs", "a") as runs: runs.write("x")
assert len(pathlib.Path("runs").read_text()) <= {}, "the device is full"
"""


@pytest.mark.parametrize("runs", [6, 7])
def test_a_late_fault_of_the_machine_keeps_the_rounds_and_blames_no_kernel(
    app, forked, capsys, caplog, runs
):
    planted(Wasteful="")
    Path("app.py").write_text(FAILS_LATER.format(runs) + APP)
    app("prove set --json", "Wasteful")
    found = printed(capsys)
    assert found["outputs_agree"] and found["speedup"] and "only 3 rounds count" in caplog.text


TRAINER = """
import torch

model = torch.nn.Linear(4, 4)
weights = [*model.parameters()]
fused = torch.optim.Adam(weights, fused=True)

def step():
    loss = model(torch.ones(4)).sum()
    {}
    return loss.item()
"""


@pytest.mark.parametrize(
    ("update", "compared"),
    [
        ("loss.backward(); fused.step(); fused.zero_grad()", 4),
        ("loss.backward(); weights[0].data -= weights[0].grad", 4),
        ("weights[0].detach().sub_(*torch.autograd.grad(loss, weights[0]))", 4),
        ("pass", 6),
    ],
)
def test_training_is_seen_when_the_loss_is_a_number(app, update, compared):
    # Not forked: a CUDA build of torch refuses autograd in a fork of a process that has used it.
    Path("trainer.py").write_text(TRAINER.format(update))
    Path("app.py").write_text("import trainer\nfor _ in range(6): trainer.step()")
    with measured_program.measured([sys.executable, "app.py"], Path.cwd(), Launch(), step="trainer:step") as (found, _):  # fmt: skip
        assert sum(step.outputs is not None for step in found.steps) == compared


def test_prove_cannot_tell_without_kernels(app, forked, capsys):
    planted(Wasteful=None)
    assert app("prove set --json --rounds 3", "Wasteful") in (0, 1)
    found = printed(capsys)
    assert (found["outputs_agree"], found["difference"], found["kernels"]) == (True, 0, [])
    # The rate is held on drawn times: real ones would fail this test once in a hundred runs.
    draw = random.Random(0).lognormvariate
    for rounds, noise in ((3, 0.2), (5, 0.2), (5, 0.002), (30, 0.1)):
        runs = [[[draw(0, noise) for _ in range(rounds)] for _ in "ab"] for _ in range(2000)]
        verdicts = [proof.verdict_of(proof.speedup_of(*run)) for run in runs]
        assert verdicts.count("can't tell") > 0.98 * len(runs)
    assert proof.verdict_of(proof.speedup_of([11, 22, 33.3], [10, 20, 30])) == "faster"


def test_outputs_count_only_while_the_tokens_agree_and_runs_repeat(tmp_path):
    def run(name, tokens, values):
        (folder := tmp_path / name).mkdir()
        for index, value in enumerate(values):
            proof.numpy.savez(folder / f"{index}.npz", [value, -3e38])
        steps = [log.Step(kind="a", time_ms=1, tokens=token, outputs=["y"]) for token in tokens]
        return log.Log(rank=0, steps=steps, tolerance=0.01), folder

    first = run("first", "abc", [1, 1, 1])
    runs = {name: run(name, *rest) for name, rest in {"tie": ("axc", [1, 5, 5]), "off": ("abc", [1, 1, 2]), "nan": ("abc", [1, float("nan"), 1])}.items()}  # fmt: skip
    found = {name: proof.Run(each[0], proof.difference(first, each)) for name, each in runs.items()}
    assert found["off"].difference == (1, "y of step 3 (a)")
    pairs = [("tie", "tie"), ("tie", "off"), ("tie", "nan"), ("off", "off")]
    assert [proof.proof_of([found[a]], [found[b]], None).outputs_agree for a, b in pairs] == [True, False, False, None]  # fmt: skip


def test_a_size_that_comes_once_counts_unless_it_is_a_warm_up():
    def steps(prompt_ms, token_ms, **more):
        times = [("first", 900), *((f"prompt {n}", prompt_ms) for n in range(4)), *[("token", token_ms)] * 32]  # fmt: skip
        return log.Log(rank=0, steps=[log.Step(kind=k, time_ms=t, tokens="", **more) for k, t in times])  # fmt: skip

    assert proof.step_times([steps(4, 4), steps(200, 2)]) == [4, 24]
    assert proof.step_times([steps(4, 4, is_compiled=True), steps(200, 2, is_compiled=True)]) == [4, 2]  # fmt: skip


def test_outputs_say_nothing_of_a_kernel_that_ran_in_no_step(app, forked, capsys):
    planted(Wasteful=plus(100))
    assert app("prove set --json --rounds 3 --step layers:Waiting", "Waiting Wasteful") in (0, 1)
    found = printed(capsys)
    assert found["outputs_agree"] is None and found["kernels"][0]["calls"] == 6


@pytest.mark.parametrize(
    "call",
    ["torch.jit.script(torch.nn.Linear(4, 4))(x)", "torch.nn.LazyLinear(4)(x)", "torch.vmap(torch.nn.Linear(4, 4))(x)"],
)  # fmt: skip
def test_unusual_modules_do_not_end_the_program(app, forked, call):
    planted(Wasteful=None)
    Path("app.py").write_text(f"import torch\nx = torch.ones(3, 4)\n{call}\ntorch.nn.Tanh()(x)")
    assert app("hotspots", "") == 0 and app("prove set --rounds 3", "") in (0, 1)


def test_bad_programs_and_steps_name_the_remedy(app, forked, capsys):
    planted(Waiting="\nplain, calls = run, []\ndef run(*x): return calls.append(0) or plain(*x)[: 256 - len(calls) // 4, : 64 - len(calls) // 4]\n")  # fmt: skip
    for command, words, status, message in [
        ("prove set --step layers:Absent", "Waiting", 2, "made no call of layers:Absent"),
        ("prove set --step app.py", "Waiting", 2, "is not MODULE:NAME"),
        ("hotspots", "Absent", 2, "the program ended with status 1"),
        ("prove set", "Waiting", 1, "the outputs differ: the program failed"),
    ]:
        assert app(command, words) == status
        assert message in "".join(capsys.readouterr())


@pytest.mark.gpu
def test_a_cuda_graphs_replays_are_profiled_and_compared(app, capsys):
    assert app("hotspots --json", "Wasteful cuda graph") == 0
    found = printed(capsys)
    first = found["rows"][0]
    assert (first["target"], first["calls"], found["uncaptured_share"]) == ("layers:Wasteful", 7, 0)
    assert first["share"] > 0.5 and 0 < first["of_limit"] < 0.5
    planted("cuda", Wasteful=plus(0.5))
    assert app("prove set --json", "Wasteful cuda graph") == 1
    found = printed(capsys)
    assert (found["outputs_agree"], found["steps"], len(found["at_fault"])) == (False, 7, 1)


LOOKS_AT_THE_LOCK = """
import os, pathlib, filelock, torch

@torch.compiler.disable
def note():
    locks = [*pathlib.Path(os.environ["KERNELGAUGE_LOCK_PATH"]).glob("*.lock")]
    try:
        for path in locks:
            with filelock.FileLock(path, timeout=0):
                pass
        print("free")
    except filelock.Timeout:
        print("held")

class Model(torch.nn.Module):
    def forward(self, x):
        note()
        return x + 1

x = torch.ones(4, device="cuda")
for model in (Model(), torch.compile(Model(), backend="eager")):
    model(x), model(x), note()
    x = x[:2]
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "expected"), [("0", "held held free free held free"), ("1", "free " * 6)])  # fmt: skip
def test_a_step_holds_the_gpus_lock_unless_it_compiles(app, monkeypatch, rank, expected):
    monkeypatch.setenv("RANK", rank)
    Path("app.py").write_text(LOOKS_AT_THE_LOCK)
    with measured_program.measured([sys.executable, "app.py"], Path(), Launch()) as (_, folder):
        lines = (folder.parent / "printed").read_text().splitlines()
    assert [line for line in lines if line in ("held", "free")] == expected.split()


ONE_TOKEN = """
import torch, one_token
for entry, shapes in [("linear", [(70, 112)]), ("linear_with_bias", [(70, 112), (70,)]), ("gated_mlp", [(112, 112)] * 3)]:
    run, (x, *weights) = getattr(one_token, entry), (torch.randn(shape) / 8 for shape in [(1, 2, 112), *shapes])
    torch.testing.assert_close(run(x[:, :1], *weights), run(x, *weights)[:, :1])
"""


def test_the_examples_kernels_for_one_token_agree_with_torch():
    pytest.importorskip("triton")
    variables = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    folder = Path(__file__).parents[2] / "examples/decoding"
    done = subprocess.run([sys.executable, "-Bc", ONE_TOKEN], cwd=folder, env=variables, capture_output=True, text=True)  # fmt: skip
    assert done.returncode == 0, done.stderr
