import re

import pytest
import torch
from making import definition, solution

import kernelgauge as kg
from kernelgauge.building.blame import blame_machine
from kernelgauge.building.tracebacks import users_traceback
from kernelgauge.errors import UnavailableError

X = torch.arange(128.0).view(2, 64)


def build(*args, **kwargs):
    return kg.build(definition(), solution(*args, **kwargs))


@pytest.mark.parametrize("start_with_destinations", [False, True])
@pytest.mark.parametrize(
    "source",
    [
        "def run(x): return x * 2",
        "def run(x): return [x * 2]",
        "def run(x, factor=2): return x * factor",
        "def run(x, y): y.copy_(x * 2)",
        "def run(x, y): return y.copy_(x * 2)",
        "def run(x, out=None): return torch.mul(x, 2, out=out)",
        "def run(x, out=None): out.copy_(x * 2)",
        "def run(x, **kwargs): return x * 2",
        "def run(*args, **kwargs): return args[0] * 2",
        "def run(*args, **kwargs): (x,) = args; return x * 2",
        "def run(*args, **kwargs): return args[-1].copy_(args[0] * 2)",
        "def run(*args): x, y = args; y.copy_(x * 2)",
        "@torch.no_grad()\ndef run(x, y): y.copy_(x * 2)",
        "import functools\nrun = functools.partial(torch.mul, other=2)",
    ],
)
def test_the_style_is_inferred_and_each_adapts_to_the_other(source, start_with_destinations):
    built, x = build(f"{source}\n# {start_with_destinations}"), X.clone()
    y = torch.zeros_like(x)
    if start_with_destinations:
        assert built.call_destination_passing(x, y) is None
    assert built.call_value_returning(x).equal(X * 2)
    built(x, y)
    assert y.equal(X * 2) and built(x).equal(y) and x.equal(X)


def test_empty_tensors_do_not_settle_the_style():
    built = build("def run(*args): return args[-1].copy_(args[0] * 2)  # empty first")
    assert built.call_value_returning(X[:0]).shape == (0, 64)
    x = X.clone()
    assert built.call_value_returning(x).equal(X * 2) and x.equal(X)


def test_several_outputs_come_as_a_tuple():
    two = definition(outputs={"y": "float32 rows width", "top": "int64 rows"})
    source = "def run(x, y, top): y.copy_(x); top.copy_(x.argmax(1))"
    y, top = kg.build(two, solution(source)).call_value_returning(X)
    assert y.equal(X) and top.tolist() == [63, 63]


def test_a_returned_value_is_never_broadcast_or_cast_into_a_destination():
    with pytest.raises(TypeError, match=r'returned torch.float32 \[64\] for "y"'):
        build("def run(x): return x[0]").call_destination_passing(X, torch.empty_like(X))


@pytest.mark.parametrize("entry", ["main.py", "deep/er/start.py", "kernel.v2.py", "__init__.py"])
def test_several_files_form_a_package_of_their_own(entry):
    dots = "." * (entry.count("/") + 1)
    source = f"from {dots}parts.factor import N\ndef run(x): return x * N"
    for factor in (2, 3):
        files = {entry: source, "parts/factor.py": f"N = {factor}"}
        assert build(files=files, entry_point=f"{entry}::run")(X).equal(X * factor)


def test_builds_are_cached_by_content():
    assert build(name="a") is build(name="b")
    assert build() is not build(destination_passing_style=False)


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("def run(): pass", {}, 'run() does not fit "double"; write run(x) and return y, or run(x, y) and fill y'),
        ("def run(x): pass", {"destination_passing_style": True}, "set that to false, or write run(x, y)"),
        ("def run(x, y): pass", {"destination_passing_style": False}, "set that to true, or write run(x)"),
        ("def run(x: int, *, eps): pass", {}, "run(x, *, eps) does not fit"),
        ("def forward(x): pass", {}, 'main.py has no function "run"; define it, or name one of forward'),
        ("x = 1 / 0", {}, "main.py:2: ZeroDivisionError: division by zero"),
        ("import helper", {"files": {"helper.py": "1 / 0"}}, "helper.py:1: ZeroDivisionError"),
        ("import made_up", {}, "No module named 'made_up'"),
        ("import triton\n@triton.jit\ndef run(x, y): pass", {"language": "triton"}, "name the function that launches it"),
    ],
)  # fmt: skip
def test_a_misfit_gets_its_fix(source, spec, message):
    for _ in range(2):  # a failed import must leave nothing behind
        with pytest.raises(kg.BuildError) as raised:
            build(source, **spec)
        assert message in str(raised.value)


def test_a_function_that_fails_in_both_styles_says_both():
    with pytest.raises(kg.BuildError, match=r"without destinations .*: 1\) and with them .*: 2\)"):
        build("def run(*args): raise KeyError(len(args))")(X)


def test_a_declared_package_that_is_absent_is_the_machines_lack():
    with pytest.raises(
        UnavailableError, match="absent_package is not installed; the solution declares it"
    ):
        build("import absent_package", dependencies=["absent_package>=2"])
    with pytest.raises(UnavailableError, match="pip install nvidia-cutlass-dsl"):
        build("raise ModuleNotFoundError(name='cutlass')", dependencies=["cutlass"])


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("def run(x): return helper(x)\ndef helper(x): return y", ["main.py", "main.py"]),
        ("import math\nmath.nope", ["main.py"]),
        ("def run(x)", ["main.py"]),
        ("def run(): pass", []),
    ],
)
def test_a_traceback_has_the_users_files_and_none_of_ours(source, files):
    with pytest.raises((kg.BuildError, NameError)) as raised:
        kg.build(definition(), solution(source))(torch.ones(1, 64))
    raised.value.__traceback__ = raised.tb.tb_next  # without this test's own frame
    assert re.findall(r'File "(.*)"', users_traceback(raised.value)) == files


def test_triton_without_a_gpu_is_told_of_the_interpreter():
    with pytest.raises(kg.KernelgaugeError, match="needs a GPU; set TRITON_INTERPRET=1"):
        blame_machine(RuntimeError("0 active drivers ([]). There should only be one."), solution())


def test_a_missing_return_is_named():
    with pytest.raises(TypeError, match='returned nothing; return "y"'):
        kg.build(definition(), solution("def run(x): x * 2"))(torch.ones(1, 64))
