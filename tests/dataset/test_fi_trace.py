"""Definitions with the oddities that FlashInfer's fi_trace writes."""

import copy
import json
import tempfile
from pathlib import Path

import pytest
from dialects import write
from hypothesis import given
from hypothesis import strategies as st
from making import solution, tensor, workload

import kernelgauge as kg
from kernelgauge.building.builder import build_reference
from kernelgauge.dataset.loading import load
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.reading import record_of

ROWS = "float32 rows width"


def traced(name, reference, inputs, outputs, op_type="test", **axes):
    def specs(group):
        return {key: tensor(s) if isinstance(s, str) else s for key, s in group.items()}

    return {
        "name": name,
        "op_type": op_type,
        "tags": [f"fi_api:flashinfer.{name}"],
        "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 64}, **axes},
        "inputs": specs(inputs),
        "outputs": specs(outputs),
        "reference": f"import torch\n\n{reference}\n",
    }


FUSED = traced(
    "fused",
    "def _fused_reference(hidden, residual):\n    return (hidden + residual).tanh()",
    {"hidden": ROWS, "residual": ROWS},
    {
        "output": tensor(ROWS, param="input"),
        "residual": tensor(ROWS, description="Updated (in-place: residual += input)."),
    },
)
OPTIONS = traced(
    "options",
    "def _helper(x): return x + 1\n"
    "def _options_reference(input, bias, kv_indptr, top_k, factor=2.0, mode='a', **more):\n"
    "    assert (bias, top_k, mode, kv_indptr.dtype) == (None, 3, 'a', torch.int32)\n"
    "    return _helper(input) * factor + more['shift']",
    {
        "x": ROWS,
        "bias": tensor("unknown width", optional=True),
        "kv_indptr": tensor("unknown pages", optional=True),
        "factor": tensor("float32", optional=True),
        "shift": tensor("float32 width_div_64", optional=True),
        "ignored": tensor("float32", optional=True),
        "mode": tensor("string", optional=True),
        "out": tensor(ROWS, optional=True),
    },
    {"y": tensor(ROWS, param="out")},
    top_k={"type": "const", "value": 3},
    pages={"type": "const"},
)
LACKING = traced("lacking", "def _reference(x): return _rotate(x)", {"x": ROWS}, {"y": ROWS})
GREEDY = traced(
    "greedy",
    "def _sampling_reference(probs): return probs.argmax(-1)",
    {"probs": ROWS},
    {"samples": "int64 rows"},
    "sampling",
)
ALL = [FUSED, OPTIONS, LACKING, GREEDY]


def folder(root, *definitions, under=""):
    write(root, {f"{under}{each['name']}.json": json.dumps(each) for each in definitions})
    return root


@pytest.mark.parametrize("under", ["", "dump/rank0/", "definitions/"])
def test_they_open_wherever_they_lie(tmp_path, under):
    write(tmp_path, {"settings.json": "{", "solutions/a.json": solution(of="fused").model_dump_json()})  # fmt: skip
    found = kg.TraceSet.from_path(folder(tmp_path, *ALL, under=under))
    assert (len(found.definitions), len(found.solutions["fused"]), found.problems) == (4, 1, [])
    options, fused = found.definitions["options"], found.definitions["fused"]
    assert [*options.inputs] == ["x", "kv_indptr", "factor", "shift"]
    assert (options.var_axes, options.inputs["factor"].default) == (["rows", "pages"], 2.0)
    assert ([spec.in_place for spec in fused.inputs.values()], fused.outputs) == ([True] * 2, {})
    for definition in found.definitions.values():  # as `convert` and the server pass it on
        again = record_of(kg.Definition, definition.model_dump(mode="json"), "")
        assert definition_hash(again) == definition_hash(definition)


def test_solutions_get_their_verdicts_in_either_style(tmp_path):
    updates = "def run(h, r):\n r += h\n torch.tanh(r, out=h)\n"
    sources = {
        "updates": ("fused", updates),
        "updates_and_returns": ("fused", f"{updates} return h, r"),
        "returns": ("fused", "def run(h, r): return (h + r).tanh(), h + r"),
        "forgets_the_sum": ("fused", "def run(h, r): return (h + r).tanh(), r"),
        "broadcasts": ("fused", "def run(h, r): return (h + r).tanh(), r[0]"),
        "takes_the_default": ("options", "def run(x, t, f, shift): return (x + 1) * 2 + shift"),
        "of_lacking": ("lacking", "def run(x): return x"),
        "draws": ("greedy", "def run(probs): return probs.multinomial(1)[:, 0]"),
    }
    dataset, found = kg.TraceSet.from_path(folder(tmp_path, *ALL)), {}
    for name, (of, source) in sources.items():
        dataset.solutions.setdefault(of, []).append(solution(source, name, of))
        dataset.workloads[of] = [workload(of, rows=5, pages=3)]
    coordinator = Coordinator(kg.BenchmarkConfig(devices=["cpu"]))
    coordinator.run(dataset, lambda result: found.update({result.solution: result}))
    coordinator.close()
    assert "left out helpers that it calls (_rotate)" in found.pop("of_lacking").reason
    assert "can't judge a sampler" in found.pop("draws").reason
    assert {name: trace.evaluation.kernelgauge.cause for name, trace in found.items()} == {
        **dict.fromkeys(["updates", "updates_and_returns", "returns", "takes_the_default"]),
        "forgets_the_sum": "wrong_values",
        "broadcasts": "wrong_return",
    }


def test_an_assumed_dtype_is_reported(tmp_path):
    gated = traced("gated", "def _reference(x): return x.exp()", {"x": "unknown rows"}, {"y": ROWS})
    contents = load(folder(tmp_path, gated))
    (problem,) = contents.problems
    assert "saw no tensor for x, so float32 is assumed" in problem and not problem.is_error
    assert contents.definitions["gated"].inputs["x"].dtype == "float32"


def test_a_file_that_needs_no_rewriting_keeps_the_hash_of_its_stored_results(tmp_path):
    plain = traced("plain", "def _reference(input): return input * 2", {"x": ROWS}, {"y": ROWS})
    (loaded,) = load(folder(tmp_path, plain)).definitions.values()
    assert definition_hash(loaded) == definition_hash(record_of(kg.Definition, plain, ""))
    assert build_reference(loaded)(3) == 6


def _places(value, path=()):
    yield path
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()  # fmt: skip
    for key, item in items:
        yield from _places(item, (*path, key))


@given(st.data(), st.sampled_from([None, 0, "", "unknown", "def f(:", "a b", [], [[]], {}, True]))
def test_any_damaged_value_gives_a_definition_or_a_message(data, value):
    damaged = holder = copy.deepcopy(data.draw(st.sampled_from(ALL)))
    *outer, last = data.draw(st.sampled_from([*_places(damaged)][1:]))
    for key in outer:
        holder = holder[key]
    holder[last] = value
    with tempfile.TemporaryDirectory() as root:
        write(Path(root), {"definitions/a.json": json.dumps(damaged)})
        contents = load(Path(root))
    assert contents.definitions or "a.json: " in contents.problems[0]
