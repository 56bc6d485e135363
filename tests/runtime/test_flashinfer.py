"""The FlashInfer adapters: on a GPU with the library, which compiles for minutes; else a stand-in."""

import ast
import inspect
import operator
import sys
from types import SimpleNamespace

import hypothesis
import making
import pytest
import torch
from hypothesis import strategies as st
from runtime import stand_in
from runtime.staging import crown, outcomes

import kernelgauge as kg
from kernelgauge.building.builder import build_reference
from kernelgauge.dataset.writing import write_definition
from kernelgauge.runtime.adapters import flashinfer as adapter
from kernelgauge.runtime.adapters.options import reader
from kernelgauge.runtime.adapters.templates import fused_add_rmsnorm

BF16 = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16}
LENGTHS = [37, 5, 16]


@pytest.fixture
def flashinfer(device, monkeypatch):
    if device == "cuda":
        return pytest.importorskip("flashinfer")
    monkeypatch.setitem(sys.modules, "flashinfer", stand_in)
    return stand_in


def offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def attention(flashinfer, device, name, **settings):
    """A wrapper, a function that plans it, and the arguments of its `run`."""
    torch.manual_seed(0)
    size = int(name.partition("_ps")[2] or 1)
    queries, lengths = (
        offsets([1] * 3 if "decode" in name else [20, 5, 1]),
        torch.tensor(LENGTHS).int(),
    )
    keys = offsets([-(-length // size) for length in LENGTHS])
    pages, last = torch.randperm(64).int().to(device), (lengths - 1) % size + 1
    rows, causal = int(queries[-1]), {} if "gqa_paged_decode" in name else {"causal": True}
    cache = [(64, size, 2, 128)] * 2
    if name.startswith("mla"):
        kind, tables = (
            flashinfer.mla.BatchMLAPagedAttentionWrapper,
            (queries, keys, pages, lengths, 16, 512, 64, size),
        )
        shapes = [(rows, 16, 512), (rows, 16, 64), (64, size, 512), (64, size, 64)]
    elif "ragged" in name:
        kind, tables = flashinfer.BatchPrefillWithRaggedKVCacheWrapper, (queries, keys, 8, 2, 128)
        shapes = [(rows, 8, 128), *[(sum(LENGTHS), 2, 128)] * 2]
    else:
        kind = (
            flashinfer.BatchPrefillWithPagedKVCacheWrapper
            if causal
            else flashinfer.BatchDecodeWithPagedKVCacheWrapper
        )
        tables, shapes = (
            (*[queries] * len(causal), keys, pages, last, 8, 2, 128, size),
            [(rows, 8, 128), *cache],
        )
    wrapper = kind(
        torch.zeros(128 << 20 if device == "cuda" else 1, dtype=torch.uint8, device=device),
        backend="fa2",
        **settings,
    )
    tensors = [torch.randn(shape, device=device).bfloat16() for shape in shapes]

    def plan(**options):
        wrapper.plan(*tables, **{**causal, "sm_scale": 0.07, **BF16, **options})

    plan.tables = tables
    return (
        wrapper,
        plan,
        (tensors[0], tuple(tensors[1:])) if "gqa_paged" in name else tuple(tensors),
    )


NAMES = [
    *(
        f"gqa_paged_{kind}_h8_kv2_d128_ps{size}"
        for kind in ("decode", "prefill_causal")
        for size in (1, 16)
    ),
    "gqa_ragged_prefill_causal_h8_kv2_d128",
    *(
        f"mla_paged_{kind}_h16_ckv512_kpe64_ps{size}"
        for kind in ("decode", "prefill_causal")
        for size in (1, 16)
    ),
]


def marked(definition):
    """The reference, with a sign of its own in the second output."""
    return f"{definition.reference}\nexact = run\ndef run(*args):\n    out, lse = exact(*args)\n    return [out, lse + 100]"


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("name", NAMES)
def test_attention_is_traced_replayed_and_applied(tmp_path, flashinfer, device, name):
    wrapper, plan, args = attention(flashinfer, device, name)
    before = dict(vars(type(wrapper)))
    with kg.enable_tracing(tmp_path, kg.TracingConfig(input_dump_policy="dump_all")):
        plan()
        out, lse = wrapper.run(*args, return_lse=True)
    dataset = kg.TraceSet.from_path(tmp_path)
    [(definition, [library], [trace])] = zip(
        dataset.definitions.values(),
        dataset.solutions.values(),
        dataset.workloads.values(),
        strict=True,
    )
    *recorded, scale = trace.workload.inputs.values()
    blob = dataset.get_workload_blob_tensor(recorded[0].path)
    inputs = [*(blob[each.tensor_key].to(device) for each in recorded), scale.value]
    assert (definition.name, scale.value) == (name, 0.07)
    for function in (build_reference(definition), kg.build(definition, library)):
        assert_close(function(*inputs), (out, lse))

    crown(tmp_path, {name: marked(definition)}, device)
    with kg.enable_apply(tmp_path) as runtime:
        assert_close(wrapper.run(*args, return_lse=True), (out, lse + 100))
        plan()
        given = torch.empty_like(out)
        assert wrapper.run(*args, out=given) is given
        assert_close((given, wrapper.run(*args)), (out, out))
        assert outcomes(runtime, name) == {f"{name}_won": 3}
        for other in [{"sm_scale": 0.05}, *([{"causal": False}] if "prefill" in name else [])]:
            plan(**other)
            assert wrapper.run(*args, return_lse=True)[1].max() < 50
    assert dict(vars(type(wrapper))) == before


def test_what_a_definition_does_not_say_is_left_to_the_library(tmp_path, flashinfer, device):
    wrapper, plan, (q, cache) = attention(flashinfer, device, name := NAMES[1])
    with kg.enable_tracing(tmp_path):
        plan(sm_scale=None)
        out, lse = wrapper.run_return_lse(q, cache)
    crown(tmp_path, {name: marked(kg.TraceSet.from_path(tmp_path).definitions[name])}, device)
    with kg.enable_apply(tmp_path) as runtime:
        assert_close(wrapper.run_return_lse(q, paged_kv_cache=cache), (out, lse + 100))
        assert_close(wrapper.run_return_lse(q, cache, v_scale=2.0), (2 * out, lse))
        assert_close(wrapper.run_return_lse(q, torch.stack(cache, 1)), (out, lse))
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured = wrapper.run_return_lse(q, cache)
            graph.replay()
            assert_close(captured, (out, lse))
        plan(sm_scale=None, seq_lens=torch.tensor(LENGTHS).int())
        assert_close(wrapper.run_return_lse(q, cache, k_scale=1.0), (out, lse + 100))
        plan(sm_scale=None)
    plan(sm_scale=None)  # behind the adapter's back
    with runtime:
        assert_close(wrapper.run_return_lse(q, cache), (out, lse))
    assert outcomes(runtime, name) == {f"{name}_won": 2, "not contiguous": 1}
    assert outcomes(runtime, "gqa_paged_decode_*") == {
        "the option v_scale": 1,
        "planned without a call of plan": 1,
        **({"under graph capture": 1} if device == "cuda" else {}),
    }


@pytest.fixture
def serving(tmp_path, monkeypatch):
    """Calling it starts a runtime in which a kernel wins for that attention, on the stand-in."""
    monkeypatch.setitem(sys.modules, "flashinfer", stand_in)

    def start(name):
        with kg.enable_tracing(tmp_path):
            wrapper, plan, args = attention(stand_in, "cpu", name)
            plan()
            wrapper.run(*args)
        crown(tmp_path, {name: marked(kg.TraceSet.from_path(tmp_path).definitions[name])})
        return kg.enable_apply(tmp_path)

    return start


def is_served(wrapper, *args, **options):
    return bool(wrapper.run(*args, return_lse=True, **options)[1].min() > 50)


VLLM_PLAN = {"seq_lens": torch.tensor(LENGTHS).int(), "fixed_split_size": -1}
VLLM_DECODE_PLAN = {
    **VLLM_PLAN,
    "pos_encoding_mode": "NONE",
    "window_left": -1,
    "logits_soft_cap": None,
    "o_data_type": torch.bfloat16,
    "data_type": None,
    "rope_scale": None,
    "rope_theta": None,
    "non_blocking": True,
    "block_tables": None,
    "disable_split_kv": False,
    "q_len_per_req": 1,
}
VLLM_RUN = {"q_scale": 1.0, "k_scale": 1.0, "v_scale": 1.0, "sinks": None}


@pytest.mark.parametrize(("name", "options"), [(NAMES[1], VLLM_DECODE_PLAN), (NAMES[3], VLLM_PLAN)])
def test_options_that_change_nothing_get_the_kernel(serving, name, options):
    with serving(name) as runtime:
        wrapper, plan, args = attention(stand_in, "cpu", name)
        plan(**options)
        assert is_served(wrapper, *args, **VLLM_RUN)
    assert [stats["misses"] for stats in runtime.stats().values()] == [0]


def test_each_other_option_is_left_to_the_library_and_counted(serving):
    short = torch.tensor(LENGTHS).int() - 1
    cases = [
        ({"batch_invariant": True}, {}, {}, "the option batch_invariant"),
        ({"use_cuda_graph": True}, {}, {}, "the option use_cuda_graph"),
        ({"kv_layout": "HND"}, {}, {}, "the option kv_layout"),
        ({}, {"window_left": 4}, {}, "the option window_left"),
        ({}, {"pos_encoding_mode": "ALIBI"}, {}, "the option pos_encoding_mode"),
        ({}, {"logits_soft_cap": 30.0}, {}, "the option logits_soft_cap"),
        ({}, {"fixed_split_size": 2048}, {}, "the option fixed_split_size"),
        ({}, {"disable_split_kv": True}, {}, "the option disable_split_kv"),
        ({}, {"seq_lens": short}, {}, "seq_lens that differ from the tables"),
        ({}, {"tomorrows": None}, {}, "the unknown option tomorrows"),
        ({}, {}, {"k_scale": 0.5}, "the option k_scale"),
        ({}, {}, {"q_scale": torch.ones(())}, "the option q_scale"),
        ({}, {}, {"sinks": torch.ones(8)}, "the option sinks"),
    ]
    with serving(NAMES[1]) as runtime:
        for settings, planned, options, _ in cases:
            wrapper, plan, args = attention(stand_in, "cpu", NAMES[1], **settings)
            plan(**planned)
            assert not is_served(wrapper, *args, **options)
    assert outcomes(runtime, "gqa_paged_decode_*") == {reason: 1 for *_, reason in cases}


def test_a_setting_that_is_renamed_or_set_after_the_plan_is_not_overlooked(serving):
    renamed = ["_window_left", "_batch_invariant", "_kv_layout", "_backend", "_use_cuda_graph"]
    with serving(NAMES[1]) as runtime:
        wrapper, plan, args = attention(stand_in, "cpu", NAMES[1])
        plan()
        for attribute in renamed:
            value = vars(wrapper).pop(attribute)
            assert not is_served(wrapper, *args)
            setattr(wrapper, attribute, value)
        wrapper.forward(*args, sm_scale=0.07)
        wrapper.forward(*args, sm_scale=0.07, window_left=3)
    assert runtime.stats()[NAMES[1]]["hits"] == 1
    assert outcomes(runtime, "gqa_paged_decode_*") == {
        "the option window_left": 1,
        **{f"no attribute {attribute}": 1 for attribute in renamed},
    }


def test_a_constructors_unknown_option_is_not_overlooked(serving, monkeypatch):
    class Tomorrows(stand_in.BatchDecodeWithPagedKVCacheWrapper):
        def __init__(self, float_workspace_buffer, backend, sparse=False):
            stand_in._Wrapper.__init__(self, float_workspace_buffer, backend=backend)

        plan = stand_in.BatchDecodeWithPagedKVCacheWrapper.plan
        run = stand_in.BatchDecodeWithPagedKVCacheWrapper.run

    monkeypatch.setattr(stand_in, "BatchDecodeWithPagedKVCacheWrapper", Tomorrows)
    made = [attention(stand_in, "cpu", NAMES[1])]  # nothing shows how this one was made
    with serving(NAMES[1]):
        made += [attention(stand_in, "cpu", NAMES[1], sparse=value) for value in (True, False)]
        served = [plan() or is_served(wrapper, *args) for wrapper, plan, args in made]
    assert served == [False, False, True]


def test_pages_that_change_after_the_plan_are_followed(serving):
    """With a cache that lacks the axis of its one-token pages, too."""
    with serving(NAMES[0]) as runtime:
        wrapper, plan, (q, cache) = attention(stand_in, "cpu", NAMES[0])
        plan()
        plan.tables[1].copy_(plan.tables[1].flip(0))
        cache = tuple(tensor[:, 0] for tensor in cache)
        found = wrapper.run(q, cache)
    assert runtime.stats()[NAMES[0]]["hits"] == 1
    assert_close(found, wrapper.run(q, cache))


def test_mla_is_served_through_metadata_and_pairs(serving):
    with serving(name := "mla_paged_decode_h16_ckv512_kpe64_ps16"):
        wrapper, plan, args = attention(stand_in, "cpu", name)
        names = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")
        tables, served = dict(zip(names, plan.tables, strict=False)), []
        for more, lse_mode in (None, "base2"), (None, "basee"), (torch.ones(3, 3), "base2"):
            metadata = SimpleNamespace(**tables, block_tables=more)
            wrapper.plan(metadata=metadata, page_size=16, causal=True, sm_scale=0.07, lse_mode=lse_mode)  # fmt: skip
            served.append(is_served(wrapper, query=args[:2], kv_cache=args[2:]))
    assert served == [True, False, False]


@hypothesis.given(
    st.dictionaries(
        st.sampled_from(["scale", "mode", "new", "hidden"]), st.sampled_from([None, 0, 1, 1.0, 2])
    )
)
def test_a_call_is_read_only_if_every_option_is_known_to_change_nothing(options):
    def library(x, scale=None, mode=2, new=0, **more): ...

    read = reader(library, {"x"}, {"scale": (None, 1), "mode": (1,)})
    meant = {"scale": None, "mode": 2, "new": 0} | options
    harmless = meant["scale"] in (None, 1) and (meant["mode"], meant["new"]) == (1, 0)
    assert (read(5, **options) == {"x": 5}) == (harmless and "hidden" not in options)


@pytest.mark.parametrize("is_public", [False, True])
def test_fused_add_rmsnorm_updates_both_tensors(tmp_path, flashinfer, device, is_public):
    name = "fused_add_rmsnorm_h256"
    if is_public:
        write_definition(tmp_path, fused_add_rmsnorm("", 256, 1e-6)[1].definition(name, "bfloat16"))
    start = [torch.randn(size, device=device).bfloat16() for size in [(4, 256), (4, 256), 256]]

    def updated(function, **options):
        tensors = [tensor.clone() for tensor in start]
        assert function(*tensors, **options) is None
        return tensors

    with kg.enable_tracing(tmp_path):
        expected = updated(flashinfer.fused_add_rmsnorm)
    crown(tmp_path, {name: kg.TraceSet.from_path(tmp_path).definitions[name].reference}, device)
    with kg.enable_apply(tmp_path) as runtime:
        assert_close(updated(flashinfer.norm.fused_add_rmsnorm), expected)
        assert_close(updated(flashinfer.fused_add_rmsnorm, eps=1e-6, enable_pdl=False), expected)
        updated(flashinfer.fused_add_rmsnorm, eps=1e-5)
    assert outcomes(runtime, name) == {f"{name}_won": 2}


@pytest.mark.parametrize("path", sorted({p.attribute.rpartition(".")[0] for p in adapter.PATCHES if "Wrapper" in p.attribute}))  # fmt: skip
def test_flashinfer_still_has_the_names_that_the_adapter_reads(path):
    """After a renaming, or with a new option of a constructor, calls would fall back."""
    kind = operator.attrgetter(path)(pytest.importorskip("flashinfer"))
    options = adapter._options_of(kind, "__init__", "plan", "_plan_impl", "forward")
    wanted = {name for name, setting in adapter._SETTINGS.items() if setting.option in options}
    nodes = ast.walk(ast.parse(inspect.getsource(kind)))
    assigned = {n.attr for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}  # fmt: skip
    assert {"_backend", "_sm_scale"} <= wanted
    assert (wanted | {"_plan_info"}) - assigned == set()
    assert adapter._options_of(kind, "__init__") - adapter._UNDERSTOOD_IN_INIT == set()


@pytest.mark.gpu
def test_the_stored_library_calls_pass_the_judge(tmp_path):
    flashinfer = pytest.importorskip("flashinfer")
    with kg.enable_tracing(tmp_path):
        for name in NAMES:
            wrapper, plan, args = attention(flashinfer, "cuda", name)
            plan()
            wrapper.run(*args)
        flashinfer.fused_add_rmsnorm(
            *(torch.ones(s).cuda().bfloat16() for s in [(4, 256), (4, 256), 256])
        )
    results = making.evaluate(kg.TraceSet.from_path(tmp_path), "cuda")
    assert len(results) == len(NAMES) + 1
    assert {name: each.log for name, [each] in results.items() if each.status != "PASSED"} == {}
