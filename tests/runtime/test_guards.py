"""A kernel gets a captured module's call only while that computes what was captured."""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import importlib.util
import logging
import math
import os
import queue
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runtime.captured import UNLIKE, compiled, plus, stand_in, totals, trace
from torch import nn
from torch.nn.modules import module as modules

import kernelgauge as kg

HERE = sys.modules[__name__]


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


@dataclasses.dataclass
class Settings:
    gain: float = 2.0
    step: int = 0

    def amplified(self, x):
        return x * self.gain


class Defaults:
    gain = 2.0


ACTIVATION, LIMITS, SIDE, LAYER = torch.tanh, (-0.5, 0.5), Side.LEFT, nn.LeakyReLU(0.1)
TREE, SETTINGS, FLAGS = {"layer": {"gain": 2.0}, "step": 0}, Settings(), argparse.Namespace()
GAINS, ENABLED, LOGGER = {Side.LEFT: 2.0}, {"tanh"}, logging.getLogger(__name__)
OPERATOR = torch.ops.aten.sin.default


class Using(nn.Module):
    limits = (-0.5, 0.5)

    def __init__(self, part):
        super().__init__()
        self.part, self.weight = part, nn.Parameter(torch.full((8,), 1.5))

    def forward(self, x, **more):
        return self.finish(self.part(x, **more).clamp(*self.limits)) * self.gain

    def finish(self, x):
        return x * self.weight * getattr(self.weight, "boost", 1.0)

    @property
    def gain(self):
        return 2.0


class Base(nn.Module):
    def forward(self, x):
        return x.sin()


class Derived(Base):
    def forward(self, x):
        return super().forward(x) / 2


class Typed(nn.Module):
    gain = 2.0

    def forward(self, x):
        return x * type(self).gain


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.full((8,), 0.1))

    def forward(self, x):
        return x + sum(self.parameters())


def closing(settings):
    return lambda x: x * settings.gain


def defaulting(gain):
    return lambda x, gain=gain: x * gain


def negating(function):
    return functools.wraps(function)(lambda *args, **options: -function(*args, **options))


def named(*layers):
    return nn.Sequential(collections.OrderedDict((type(each).__name__, each) for each in layers))


def importing(x):
    from runtime import captured

    return x * getattr(captured, "gain", 2.0)


@functools.cache
def cached_settings():
    return Settings()


def part(other):
    return lambda patch, model: setattr(model, "part", other)


def setting(owner, name, value):
    return lambda patch, model: patch.setattr(owner, name, value, raising=False)


def own(name, value, owner=lambda model: model):
    return lambda patch, model: patch.setattr(owner(model), name, value, raising=False)


def item(owner, key, value):
    return lambda patch, model: patch.setitem(owner, key, value)


ONE_LINE = [lambda x: x + x, lambda x: x * x]
# name: (the part that is captured; a change after which the model computes something else)
CHANGES = {
    "order of children": (named(nn.ReLU(), nn.Sigmoid()), part(named(nn.Sigmoid(), nn.ReLU()))),
    "one more parameter": (Summing(), own("second", nn.Parameter(torch.ones(8)), lambda model: model.part)),
    "lambdas on one line": (ONE_LINE[0], part(ONE_LINE[1])),
    "list in a partial": (functools.partial(torch.roll, shifts=[1], dims=[1]), part(functools.partial(torch.roll, shifts=[2], dims=[1]))),
    "object in a closure": (closing(Settings(2.0)), part(closing(Settings(3.0)))),
    "namespace in a closure": (closing(types.SimpleNamespace(gain=2.0)), part(closing(types.SimpleNamespace(gain=3.0)))),
    "module for a function": (torch.sin, part(nn.Tanh())),
    "method for a function": (torch.sin, part(Settings().amplified)),
    "plain function for a cached one": (lambda x: x * cached_settings().gain, setting(HERE, "cached_settings", lambda: Settings(3.0))),
    "function for a partial": (functools.partial(torch.mul, other=2), part(torch.neg)),
    "global operator": (lambda x: OPERATOR(x), setting(HERE, "OPERATOR", torch.ops.aten.cos.default)),
    "default": (defaulting(2.0), part(defaulting(3.0))),
    "wrapper of the same name": (F.silu, part(negating(F.silu))),
    "under torch's decorator": (torch.no_grad()(closing(Settings(2.0))), part(torch.no_grad()(closing(Settings(3.0))))),
    "method on the instance": (torch.sin, own("finish", torch.exp)),
    "method on the class": (torch.sin, setting(Using, "finish", lambda self, x: x.exp())),
    "property": (torch.sin, setting(Using, "gain", property(lambda self: 3.0))),
    "tuple on the instance": (torch.sin, own("limits", (0.0, 6.0))),
    "tuple on the class": (torch.sin, setting(Using, "limits", (0.0, 6.0))),
    "attribute of a weight": (torch.sin, own("boost", 3.0, lambda model: model.weight)),
    "child's class": (nn.Tanh(), setting(nn.Tanh, "forward", lambda self, x: -x)),
    "child's base class": (Derived(), setting(Base, "forward", lambda self, x: -x)),
    "child's call": (Base(), setting(Base, "__call__", lambda self, x: -x)),
    "function of torch": (nn.Softsign(), setting(F, "softsign", negating(F.softsign))),
    "global function": (lambda x: ACTIVATION(x), setting(HERE, "ACTIVATION", torch.cos)),
    "global tuple": (lambda x: x.clamp(*LIMITS), setting(HERE, "LIMITS", (0.0, 0.1))),
    "global enum": (lambda x: x.sin() if SIDE is Side.LEFT else x.cos(), setting(HERE, "SIDE", Side.RIGHT)),
    "global module": (lambda x: LAYER(x), setting(LAYER, "negative_slope", 0.9)),
    "global set": (lambda x: x.tanh() if "tanh" in ENABLED else -x, setting(HERE, "ENABLED", {"exp"})),
    "nested global": (lambda x: x * TREE["layer"]["gain"], item(TREE["layer"], "gain", 3.0)),
    "global by a computed key": (lambda x: x * GAINS[SIDE], item(GAINS, Side.LEFT, 3.0)),
    "global's method": (lambda x: SETTINGS.amplified(x), setting(SETTINGS, "gain", 3.0)),
    "global's new attribute": (lambda x: x * getattr(FLAGS, "gain", 2.0), setting(FLAGS, "gain", 3.0)),
    "method on a global": (lambda x: SETTINGS.amplified(x), item(vars(SETTINGS), "amplified", torch.neg)),
    "global class": (lambda x: x * Defaults.gain, setting(Defaults, "gain", 3.0)),
    "class of a new object": (lambda x: x * Defaults().gain, setting(Defaults, "gain", 3.0)),
    "read from the class": (Typed(), setting(Typed, "gain", 3.0)),
    "imported in the call": (importing, setting(sys.modules["runtime.captured"], "gain", 3.0)),
    "environment": (lambda x: -x if os.environ.get("NEGATES") else x + x, item(os.environ, "NEGATES", "1")),
}  # fmt: skip


@pytest.fixture
def x():
    return torch.linspace(-1, 1, 32).view(4, 8)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_gives_the_call_back_to_the_original(tmp_path, monkeypatch, x, name):
    model, change = Using(CHANGES[name][0]), CHANGES[name][1]
    [line] = trace(tmp_path, lambda: model(x), Using)
    with torch.no_grad():
        before = model(x)
        with kg.enable_apply(stand_in(tmp_path, plus(100))) as runtime:
            torch.testing.assert_close([model(x), compiled(model)(x)], [before + 100] * 2, msg=line)
            change(monkeypatch, model)
            found = model(x)
            assert totals(runtime) == {"hits": 2, UNLIKE: 1}
            found_compiled = compiled(model)(x)
        expected = model(x)
        torch.testing.assert_close([found, found_compiled], [expected, compiled(model)(x)])
    assert not torch.allclose(before, expected)


@pytest.mark.parametrize(
    ("function", "owner"),
    [(lambda x: x * cached_settings().gain, cached_settings()), (lambda x: x * sum(vars(FLAGS).values(), 2.0), FLAGS)],
)  # fmt: skip
def test_a_cached_object_and_listed_attributes_are_checked(
    tmp_path, monkeypatch, x, function, owner
):
    model = Using(function)
    trace(tmp_path, lambda: model(x), Using)
    with torch.no_grad():
        with kg.enable_apply(stand_in(tmp_path, plus(100))):
            assert model(x).min() > 50
            monkeypatch.setattr(owner, "gain", 3.0, raising=False)
            found = model(x)
        torch.testing.assert_close(found, model(x))


@pytest.mark.parametrize("name", ["global function", "nested global", "object in a closure", "global's method"])  # fmt: skip
def test_compiled_code_sees_a_later_change(tmp_path, monkeypatch, x, name):
    model = Using(CHANGES[name][0])
    trace(tmp_path, lambda: model(x), Using)
    with torch.no_grad():
        with kg.enable_apply(stand_in(tmp_path, plus(100))):
            run = compiled(model)
            assert run(x).min() > 50
            CHANGES[name][1](monkeypatch, model)
            found = run(x)
        torch.testing.assert_close(found, model(x))


def test_compiled_code_sees_a_closures_variable_change(tmp_path, x):
    gain = 2.0
    model = Using(lambda x: x * gain)
    trace(tmp_path, lambda: model(x), Using)
    with torch.no_grad(), kg.enable_apply(stand_in(tmp_path, plus(100))):
        run = compiled(model)
        assert run(x).min() > 50
        gain = 0.0
        assert run(x).abs().max() == 0


@pytest.mark.parametrize(
    "name", ["order of children", "lambdas on one line", "attribute of a weight"]
)
def test_two_traced_variants_each_get_their_own_kernel(tmp_path, monkeypatch, x, name):
    models = [Using(CHANGES[name][0]) for _ in range(2)]
    CHANGES[name][1](monkeypatch, models[1])
    with torch.no_grad():
        expected = [model(x) + 100 for model in models]
        assert len(trace(tmp_path, lambda: [model(x) for model in models], Using)) == 2
        with kg.enable_apply(stand_in(tmp_path, plus(100))):
            torch.testing.assert_close([model(x) for model in models], expected)


def joined(parts, **more):
    return torch.cat([*parts.values(), *more.values()]) * 2


def test_the_order_of_keys_and_keywords_counts(tmp_path, x):
    y, z = x + 1, x + 2

    def calls():
        return [
            HERE.joined({"a": x, "b": y}, c=z, d=-z),
            HERE.joined({"b": y, "a": x}, c=z, d=-z),
            HERE.joined({"a": x, "b": y}, d=-z, c=z),
        ]

    first, *others = calls()
    trace(tmp_path, lambda: HERE.joined({"a": x, "b": y}, c=z, d=-z), joined)
    with kg.enable_apply(stand_in(tmp_path, plus(100))):
        for run in (calls, compiled(calls)):
            torch.testing.assert_close(run(), [first + 100, *others])


@contextlib.contextmanager
def doubles_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("function", "mode"),
    [
        (lambda x: x.sin() if torch.is_grad_enabled() else x.cos(), torch.enable_grad),
        (lambda x: x.sin() if torch.is_inference_mode_enabled() else x.cos(), torch.inference_mode),
        (lambda x: x * torch.ones(8), doubles_by_default),
        (nn.Tanh(), lambda: modules.register_module_forward_hook(lambda m, args, y: -y if type(m) is nn.Tanh else y)),
        (nn.Tanh(), lambda: modules.register_module_forward_pre_hook(lambda m, args: -args[0] if type(m) is nn.Tanh else None)),
    ],
)  # fmt: skip
def test_another_mode_of_torch_gives_the_call_back(tmp_path, x, function, mode):
    model = Using(function).requires_grad_(False)
    trace(tmp_path, lambda: model(x), Using)
    with torch.no_grad():
        with mode():
            expected = model(x)
        with kg.enable_apply(stand_in(tmp_path, plus(100))) as runtime:
            assert model(x).min() > 50
            with mode():
                torch.testing.assert_close(model(x), expected)
    assert totals(runtime) == {"hits": 1, UNLIKE: 1}


def test_another_rank_gives_the_call_back(tmp_path, x):
    fakes = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    model = Using(lambda x: x * torch.distributed.get_rank())

    @contextlib.contextmanager
    def of_rank(rank):
        torch.distributed.init_process_group(
            "fake", store=fakes.FakeStore(), rank=rank, world_size=2
        )
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()

    with of_rank(1):
        trace(tmp_path, lambda: model(x), Using)
    with torch.no_grad(), kg.enable_apply(stand_in(tmp_path, plus(100))):
        with of_rank(1):
            assert model(x).min() > 50 and compiled(model)(x).min() > 50
        with of_rank(0):
            assert model(x).abs().max() == 0


def test_a_branch_on_requires_grad_counts_without_autograd(tmp_path, x):
    model = Using(lambda x: x.sin() if x.requires_grad else x.cos())
    trace(tmp_path, lambda: model(x), Using)
    with torch.no_grad():
        expected = [model(x) + 100, model(leaf := x.clone().requires_grad_())]
        with kg.enable_apply(stand_in(tmp_path, plus(100))):
            torch.testing.assert_close([model(x), model(leaf)], expected)


def careful(x):
    if x.dim() > 2:
        return x * SETTINGS.step
    LOGGER.debug("two axes")
    return x * TREE["layer"]["gain"] * SETTINGS.gain / math.sqrt(math.pi) * float(np.prod(LIMITS))


def test_what_the_call_does_not_read_may_change(tmp_path, monkeypatch, x):
    trace(tmp_path, lambda: Using(careful)(x), Using)
    monkeypatch.setitem(TREE, "step", 1)
    monkeypatch.setattr(SETTINGS, "step", 1)
    model = Using(careful)
    model.weight.note = "unread"
    with torch.no_grad(), kg.enable_apply(stand_in(tmp_path, plus(100))):
        assert model(x).min() > 50


def test_a_file_that_was_run_without_an_import_has_its_globals_checked(tmp_path, x):
    (tmp_path / "loose.py").write_text("GAIN = 0.25\ndef scaled(x):\n    return x * GAIN\n")
    spec = importlib.util.spec_from_file_location("loose", tmp_path / "loose.py")
    spec.loader.exec_module(loose := importlib.util.module_from_spec(spec))
    model = Using(loose.scaled)
    trace(tmp_path / "set", lambda: model(x), Using)
    with torch.no_grad(), kg.enable_apply(stand_in(tmp_path / "set", plus(100))):
        assert model(x).min() > 50 and compiled(model)(x).min() > 50
        loose.GAIN = 0.0
        assert model(x).abs().max() == 0


def test_a_closure_that_no_check_can_reach_gets_no_kernel(tmp_path, x):
    gain = 2.0

    @torch.library.custom_op("guards::amplified", mutates_args=())
    def amplified(x: torch.Tensor) -> torch.Tensor:
        return x * gain

    lines = trace(tmp_path, lambda: Using(lambda x: torch.ops.guards.amplified(x))(x), Using)
    assert lines[-1].endswith("it runs amplified, whose variable gain no check can reach")


def test_a_librarys_replaced_function_gives_the_call_back(tmp_path, monkeypatch):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    from runtime import families

    run = families.llama()
    trace(tmp_path, run, llama.LlamaAttention)
    with torch.no_grad():
        expected = run()
        with kg.enable_apply(stand_in(tmp_path)) as runtime:
            torch.testing.assert_close(run(), expected)
            hits = totals(runtime)["hits"]
            monkeypatch.setattr(llama, "rotate_half", negating(llama.rotate_half))
            run()
    assert totals(runtime)["hits"] == hits > 0 and totals(runtime)[UNLIKE] >= 8


LOSSES, LAST, MASKS, LOCAL, QUEUE = [], None, {}, threading.local(), queue.SimpleQueue()


@functools.lru_cache
def triangle(size):
    return torch.ones(size, size).tril()


def appending(x):
    LOSSES.append(x.mean())
    return x * 2


def rebinding(x):
    global LAST
    LAST = x + 1
    return x * 2


def memoizing(x):
    if 4 not in MASKS:
        MASKS[4] = torch.ones(4, 4).tril()
    return MASKS[4] @ x


def with_a_default(x, seen=collections.deque()):  # noqa: B006
    seen.append(x.sum())
    return x * 2


def per_thread(x):
    LOCAL.last = x + 1
    return x * 2


def queueing(x):
    QUEUE.put(x + 1)
    return x * 2


def marking(x):
    x.norm_of_it = x.norm()
    return x * 2


class Collecting(nn.Module):
    seen = []

    def forward(self, x):
        self.seen.append(x.sum())
        return x * 2


def enclosing():
    last = None

    def remember(x):
        nonlocal last
        last = x + 1 if last is None else last + 1
        return x * 2

    return remember, lambda: [last - 1]


def hooked():
    layer, outputs = nn.Tanh(), []
    layer.register_forward_hook(lambda module, args, output: outputs.append(output))
    return layer, lambda: outputs


# name: (the part; the tensors that one call has left behind; words of the reason)
EFFECTS = {
    "list": (appending, lambda: LOSSES, "changes the global LOSSES"),
    "variable": (rebinding, lambda: [LAST], "changes the global LAST"),
    "dict": (memoizing, lambda: [*MASKS.values()], "changes the global MASKS"),
    "lru_cache": (lambda x: triangle(len(x)) @ x, lambda: [triangle(4)], "keeps a tensor in the cache of triangle"),
    "default": (with_a_default, lambda: with_a_default.__defaults__[0], "changes a default of with_a_default"),
    "thread": (per_thread, lambda: [LOCAL.last], "changes the global LOCAL"),
    "queue": (queueing, lambda: [QUEUE.get() for _ in range(QUEUE.qsize())], "uses a SimpleQueue from the global QUEUE"),
    "class": (Collecting(), lambda: Collecting.seen, "changes the class Collecting"),
    "closure": (*enclosing(), "changes last, which remember has from an enclosing function"),
    "hook": (*hooked(), "which has hooks"),
}  # fmt: skip


@pytest.mark.parametrize("name", EFFECTS)
def test_tracing_leaves_the_program_only_its_own_side_effects(tmp_path, x, name):
    function, left, words = EFFECTS[name]
    lines = trace(tmp_path, lambda: Using(function)(x), Using)
    assert [type(tensor) for tensor in left()] == [torch.Tensor]
    assert words in lines[-1] and not (tmp_path / "bindings").exists()


def test_a_call_that_marks_a_tensor_gets_no_kernel(tmp_path, x):
    lines = trace(tmp_path, lambda: Using(marking)(x), Using)
    assert lines[-1].endswith("it sets norm_of_it on a tensor") and x.norm_of_it == x.norm()
