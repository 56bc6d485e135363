"""Generated inputs are valid: index tables, quantised values and SOL-ExecBench's conventions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from making import definition, tensor

from kernelgauge.checking import fp4
from kernelgauge.checking.index_tables import make_tables
from kernelgauge.checking.random_values import fill_for


def tables(shapes, sizes, seed=0, **specs):
    inputs = {name: specs.get(name, "int32 rows") for name in shapes}
    return make_tables(definition(inputs=inputs), shapes, sizes, shapes, seed)


@given(st.integers(1, 9), st.integers(0, 40), st.sampled_from([1, 4, 64]), st.integers(0, 50), st.integers(0, 9))  # fmt: skip
def test_paged_tables_agree(batch, more_queries, page_size, more_pages, seed):
    queries = batch + more_queries
    used = batch + -(-queries // page_size) + more_pages
    shapes = {"q": (queries, 8), "k_cache": (used + 3, page_size, 8), "kv_indices": (used,)}
    shapes |= dict.fromkeys(("qo_indptr", "kv_indptr"), (batch + 1,))
    shapes |= dict.fromkeys(("kv_last_page_len", "kv_len_arr"), (batch,))
    made = tables(shapes, {"page_size": page_size}, seed)
    assert made["qo_indptr"][[0, -1]].tolist() == [0, queries]
    assert made["kv_indptr"][[0, -1]].tolist() == [0, used]
    assert len(set(made["kv_indices"].tolist()) & set(range(used + 3))) == used
    last = made["kv_last_page_len"]
    assert 1 <= last.min() <= last.max() <= page_size
    assert torch.equal(made["kv_len_arr"], (made["kv_indptr"].diff() - 1) * page_size + last)
    assert (made["kv_len_arr"] >= made["qo_indptr"].diff()).all()
    assert (made["qo_indptr"].diff() >= 1).all()


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 99))
def test_sequences_keep_to_a_given_bound(batch, longest, seed):
    total = batch + seed % (batch * longest - batch + 1)
    made = tables({"x": (total, 8), "cu_seqlens": (batch + 1,)}, {"max_seqlen": longest}, seed)
    lengths = made["cu_seqlens"].diff()
    assert (lengths.sum(), lengths.min() >= 1, lengths.max() <= longest) == (total, True, True)


def test_lengths_fill_pages_whose_axis_has_any_name():
    made = tables({"k_cache": (99, 16, 2, 8), "block_table": (30, 3), "seq_lens": (30,)}, {})
    assert 32 < made["seq_lens"].max() <= 48


def test_other_indices_stay_in_range():
    shapes = {"ckv_cache": (3, 4, 8), "sparse_indices": (5, 16), "cos_sin_cache": (7, 2)}
    shapes |= {"positions": (99,), "state": (6, 2), "state_batch_indices": (6,), "topk_ids": (9, 3)}
    packed = tensor("int32 rows", description="Packed, with a weight")
    made = tables(shapes, {"page_size": 4, "num_experts": 4}, topk_ids=packed)
    for row in made["sparse_indices"].tolist():
        valid = row[: row.index(-1)]
        assert (len(set(valid) & set(range(12))), set(row[len(valid) :])) == (len(valid), {-1})
    assert set(made["positions"].tolist()) == set(range(7))
    assert sorted(made["state_batch_indices"].tolist()) == list(range(6))
    assert all(len(set(row) & {0, 1, 2, 3}) == 3 for row in (made["topk_ids"] >> 16).tolist())
    shares = made["topk_ids"].short().view(torch.bfloat16).sum(1)
    assert shares.tolist() == pytest.approx([1] * 9, abs=0.01)


def test_fp4_packs_the_even_value_low():
    data = torch.arange(256, dtype=torch.uint8)[None]
    values = fp4.unpack(data)
    assert values[0, 2 * 0xF2 :][:2].tolist() == [1, -6]
    assert torch.equal(fp4.unpack(fp4.pack(values * 1.04)), values)


def filled(name, dtype=torch.float32, dialect="sol", others=None, op_type="test"):
    made = definition(inputs={name: f"{str(dtype)[6:]} rows width", **(others or {})})
    values = torch.empty(256, 256, dtype=dtype)
    shapes = dict.fromkeys(made.inputs, values.shape)
    fill_for(made.model_copy(update={"dialect": dialect, "op_type": op_type}), name, shapes)(
        values, torch.Generator().manual_seed(0)
    )
    return values


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("input_layernorm_weight", lambda x: (x == 1).all()),
        ("norm2_bias", lambda x: (x == 0).all()),
        ("o_proj_weight", lambda x: abs(x.std() * 16 - 1) < 0.02),
        ("causal_mask", lambda x: torch.equal(x < -1e30, torch.ones(256, 256).triu(1).bool()) and not x.tril().any()),
        ("text_mask", lambda x: x.unique().tolist() == [0, 1]),
        ("cos", lambda x: x.abs().max() <= 1),
        ("running_var", lambda x: x.min() >= 0.1),
        ("A_log", lambda x: -5 <= x.min() <= x.max() <= -1),
        ("attn_weights", lambda x: torch.allclose(x.sum(1), torch.ones(256))),
    ],
)  # fmt: skip
def test_sols_conventions_hold_only_for_its_problems(name, holds):
    assert holds(filled(name))
    assert not holds(filled(name, dialect=None))


@pytest.mark.parametrize("name", ["x_scale", "a_descale", "sfb", "scale_a", "x_scales_inv"])
def test_scales_have_many_spellings(name):
    others = {"x": "uint8 rows width"}
    assert filled(name, dialect=None, others=others).min() >= 0.5
    assert filled(name, torch.uint8, None, others).unique().tolist() == [126, 127, 128]


def test_recurrences_decay():
    assert filled("A", dialect=None, op_type="mamba_ssu").max() < 0
    assert torch.allclose(filled("k", dialect=None, op_type="gdn").norm(dim=1), torch.ones(256))


def test_scales_are_positive_and_router_logits_have_no_ties():
    scales = filled("x_scale", dialect=None, others={"x": "float8_e4m3fn rows width"})
    assert 0.5 <= scales.min() < 0.6 < 1.9 < scales.max() <= 2
    best = filled("routing_logits", torch.bfloat16, None).topk(16).values
    assert (best.diff() < 0).all()
