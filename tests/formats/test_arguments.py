import gc
import math
import weakref

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from making import definition, tensor

import kernelgauge as kg
from kernelgauge.building.returns import returned_values, returning_outputs
from kernelgauge.formats.arguments import arranger, flatten, flatten_result
from kernelgauge.formats.definition import definition_hash

leaves = st.sampled_from([None, True, -3, 0.5, -math.inf, torch.half, torch.ones(1)]) | st.text(
    max_size=5
)
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(st.lists(values, max_size=3))
def test_arguments_come_back_from_their_inputs(arguments):
    inputs, expressions = flatten({f"p{place}": value for place, value in enumerate(arguments)})
    again = [arranger(text, [*inputs])([*inputs.values()]) for text in expressions.values()]
    assert repr(again) == repr(arguments)


@given(values)
def test_a_result_is_taken_apart_into_the_outputs_that_were_found_in_it(result):
    outputs, expression = flatten_result(result, "y")
    assume(outputs)
    task = changed(outputs=dict.fromkeys(outputs, tensor("float32 rows")), result=expression)
    found = returned_values(returning_outputs(lambda x: result, task)(None), [*outputs])
    assert [*map(id, found)] == [*map(id, outputs.values())]


def changed(**fields):
    return kg.Definition.model_validate(definition().model_dump() | fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"arguments": {"x": "open('f')"}}, "arguments.x: .* is no argument"),
        ({"arguments": {"x": "(x, z)"}}, "is no argument"),
        ({"result": "(x, None)"}, "result: .* is no argument or result"),
        ({"result": "(y, y)"}, "name each output once"),
        ({"result": "(None,)"}, "name each output once"),
        ({"inputs": {"x": tensor("float32 rows width", strides=["width"])}}, "one for each axis"),
        ({"inputs": {"x": tensor("float32 rows", strides=["step"])}}, '"step" is not an axis'),
        ({"inputs": {"x": tensor("float32 rows", variable_size=True)}}, "is not for inputs"),
        ({"outputs": {"y": tensor("float32 rows", as_given=True)}}, "is not for outputs"),
    ],
)
def test_misuse_is_named(fields, words):
    with pytest.raises(ValueError, match=words):
        changed(**fields)


def test_each_key_counts_in_the_hash_and_is_written_only_when_used():
    flags = [{"as_given": True}, {"requires_grad": True}, {"strides": ["width", "rows"]}]
    made = [changed(inputs={"x": tensor("float32 rows width", **flag)}) for flag in flags]
    made += [changed(outputs={"y": tensor("float32 rows width", variable_size=True)})]
    made += [changed(arguments={"x": "[x]"}), changed(result="(y, None)"), definition()]
    assert len({*map(definition_hash, made)}) == len(made)
    written = definition().model_dump_json()
    assert not any(key in written for key in ("as_given", "strides", "variable_size", "arguments"))


def test_flattening_keeps_no_tensor_alive():
    value = torch.ones(1)
    alive = weakref.ref(value)
    gc.disable()
    try:
        flatten({"pair": (value, None)})
        del value
        assert alive() is None
    finally:
        gc.enable()
