"""YAML that is small and stands for much, is deep, or repeats a key."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import kernelgauge as kg
from kernelgauge.formats.yaml_text import read_yaml

DOUBLING = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
VALUES = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=10,
)


@given(VALUES)
def test_what_yaml_writes_is_read(value):
    assert read_yaml(yaml.safe_dump([value, value]), "file") == [value, value]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (DOUBLING, "over 100,000 values"),
        ("extra: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("extra: &a {b: *a}", "within itself"),
        ("atol: 1\nrtol: 1\natol: 2", 'line 3 repeats the key "atol"'),
        ("op_type_config: {moe: {atol: 1}, moe: {}}", 'repeats the key "moe"'),
        ("atol: !!bool x", "does not fit its !! tag"),
        ("atol: !!timestamp x", "does not fit its !! tag"),
        ("iterations: 1000000000000", "iterations"),
    ],
    ids=lambda text: text[:20],
)
def test_a_settings_file_is_refused_with_the_cause(tmp_path, text, words):
    (path := tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(kg.KernelgaugeError, match=words):
        kg.BenchmarkConfig.from_yaml(path)


def test_anchors_and_merges_still_work(tmp_path):
    text = "op_type_config:\n  moe: &loose {atol: 1, rtol: 2}\n  gemm: {<<: *loose, atol: 3}"
    (path := tmp_path / "settings.yaml").write_text(text)
    assert kg.BenchmarkConfig.from_yaml(path).op_type_config["gemm"] == kg.EvalConfig(
        atol=3, rtol=2
    )
