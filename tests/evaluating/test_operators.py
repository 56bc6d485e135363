"""Operators that an elementwise comparison can't judge: right kernels pass, planted faults fail."""

import functools
import re
import tempfile
from pathlib import Path

import pytest
from making import dataset, definition, solution, tensor, workload

import kernelgauge as kg
from kernelgauge.evaluating.coordinator import Coordinator

SAMPLER = """
def run(probs, top_k, top_p):
    likeliest, tokens = probs.sort(1, descending=True)
    likeliest = likeliest * (torch.arange(probs.shape[1], device=probs.device) < top_k[:, None])
    sums = likeliest.cumsum(1)
    kept = likeliest * (sums - likeliest <= top_p[:, None] * sums[:, -1:])
    return tokens.gather(1, torch.multinomial(kept, 1))[:, 0]
"""
TOP_K_SAMPLER = SAMPLER.replace(", top_p)", ")").replace("top_p[:, None]", "2")
TOP_K = """
def run(x):
    values, indices = x.topk(8, dim=1, sorted=SORTED)
    return values, indices.int()
"""
LAST_TIES_FIRST = """
def run(x):
    values, indices = x.flip(1).sort(dim=1, descending=True, stable=True)
    values, indices = values[:, :8], (63 - indices[:, :8]).int()
    return values, indices
"""
ATTENTION = """
def run(q, k_cache, v_cache, qo_indptr, kv_indptr, kv_indices, kv_last_page_len, sm_scale):
    output = torch.zeros_like(q)
    plan = qo_indptr.tolist(), kv_indptr.tolist(), kv_indices.long(), kv_last_page_len.tolist()
    queries, pages, indices, last = plan
    for b in range(len(last)):
        own = indices[pages[b]:pages[b + 1]]
        length = (len(own) - 1) * k_cache.shape[1] + last[b]
        k, v = (cache[own].flatten(0, 1)[:length].float() for cache in (k_cache, v_cache))
        logits = q[queries[b]:queries[b + 1]].float() @ k.T * sm_scale
        future = torch.ones_like(logits, dtype=torch.bool).triu(length - len(logits) + 1)
        weights = logits.masked_fill(future, -torch.inf).softmax(1)
        output[queries[b]:queries[b + 1]] = weights @ v
    return output
"""
EXPERT = """
def run(x, x_scale, up_weights, up_weights_scale, down_weights):
    hidden = (x.float() * x_scale[:, None]) @ (up_weights.float() * up_weights_scale[:, None]).T
    hidden = torch.nn.functional.silu(hidden)
    return (hidden @ down_weights.float().T).bfloat16()
"""
FP4 = """
SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
def unpack(x):
    data, table = x.view(torch.uint8).long(), torch.tensor(SIZES + [-s for s in SIZES], device=x.device)
    return table[torch.stack([data & 15, data >> 4], -1).flatten(1)]
def run(x):
    values = unpack(x)
    return values.bfloat16(), (x.view(torch.uint8) ^ 0x88).view(torch.float4_e2m1fn_x2)
"""
INDEXER = """
def run(q_index_fp8, k_index_cache_fp8, weights, seq_lens, block_table):
    data = k_index_cache_fp8.view(torch.uint8).flatten(1)
    keys = data[:, :4 * 64].contiguous().view(torch.float8_e4m3fn).float().view(-1, 4, 64)
    keys = keys * data[:, 4 * 64:].contiguous().view(torch.float32)[..., None]
    chosen = torch.full((len(weights), 8), -1, dtype=torch.int32, device=weights.device)
    for b, length in enumerate(seq_lens.tolist()):
        pages = block_table[b].long()
        scores = weights[b] @ (q_index_fp8[b].float() @ keys[pages].flatten(0, 1)[:length].T).relu()
        best = scores.topk(min(8, length)).indices
        chosen[b, :len(best)] = pages[best // 4] * 4 + best % 4
    return chosen
"""
ANY_ORDER = """
def run(x): return x[:, torch.randperm(64)]
def check(inputs, found, expected):
    assert torch.equal(found["y"].sort(1).values, inputs["x"].sort(1).values), "is no permutation"
"""
ROUTER = """
def run(x, p):
    chosen = torch.stack([row.topk(8).indices for row in x])
    return chosen, p.gather(1, chosen)
"""
ROUTED = "def run(x, p):\n chosen = 63 - x.flip(1).argsort(dim=1, descending=True, stable=True)[:, :8]\n "
RELATED = """
def run(x, norms, sign): return x / norms[:, None]
def make(axes, device):
    torch.manual_seed(0)
    sign = (torch.rand(1) > 0.1) * 2.0 - 1
    x = torch.rand(axes["rows"], 64) * sign
    return {"x": x, "norms": x.norm(dim=1), "sign": sign}
"""
PAIR = "def run(x): return x * 2, x.sum(1)"


def changed(source, old, new):
    assert old in source
    return source.replace(old, new)


def operator(name, reference, inputs, outputs, axes, solutions, **fields):
    """`solutions` maps a name to its source, and to None if it is right or to words of its reason."""
    made = definition(reference, inputs, outputs, name).model_copy(update=fields)
    return made, workload(name, **axes), solutions


TOP_K_TENSORS = ({"x": "bfloat16 rows width"}, {"values": "bfloat16 rows k", "indices": "int32 rows k"}, {"rows": 40, "k": 8})  # fmt: skip
CACHE = "bfloat16 num_pages page_size width"
OPERATORS = [
    operator("sampling", SAMPLER, {"probs": "float32 rows width", "top_k": "int32 rows", "top_p": "float32 rows"}, {"samples": "int64 rows"}, {"rows": 64}, {
        "by_noise": (changed(SAMPLER, "torch.multinomial(kept, 1)", "(kept / torch.empty_like(kept).exponential_()).argmax(1, True)"), None),
        "greedy": ("def run(probs, k, p): return probs.argmax(1)", "draws fell in the"),
        "no_top_p": (changed(SAMPLER, "top_p[:, None]", "2"), "where the filters keep"),
        "one_number_for_all_rows": (changed(SAMPLER, "torch.multinomial(kept, 1)", "(kept.cumsum(1) < torch.rand((), device=kept.device) * kept.sum(1, True)).sum(1, True)"), "two rows agreed|draws fell|drew one token"),
        "one_seed": (changed(SAMPLER, "    sums =", "    torch.manual_seed(1)\n    sums ="), "draw|drew"),
    }, op_type="sampling"),
    operator("top_k_sampling_from_probs", TOP_K_SAMPLER, {"probs": "float32 rows width", "top_k": "int32 rows"}, {"samples": "int64 rows"}, {"rows": 64}, {
        "one_token_fewer": (changed(TOP_K_SAMPLER, "< top_k[:, None]", "< (top_k[:, None] - 1).clamp(min=1)"), "draws fell in the"),
    }),
    operator("top_k", changed(TOP_K, "SORTED", "True"), *TOP_K_TENSORS, {
        "other_ties": (LAST_TIES_FIRST, None),
        "unsorted": (changed(LAST_TIES_FIRST, "return values, indices", "return values, indices.flip(1)"), 'output "indices"'),
        "repeats_a_tie": (changed(LAST_TIES_FIRST, "    return", "    indices[:, 1:] = indices[:, :-1].where(values.diff() == 0, indices[:, 1:])\n    return"), 'output "indices"'),
    }),
    operator("top_k_unsorted", changed(TOP_K, "SORTED", "False"), *TOP_K_TENSORS, {
        "in_order": (LAST_TIES_FIRST, None),
        "unpaired": (changed(LAST_TIES_FIRST, "return values,", "return values.flip(1),"), "output"),
    }),
    operator("router", ROUTER, {"x": "bfloat16 rows width", "p": "float32 rows width"}, {"experts": "int64 rows k", "weights": "float32 rows k"}, {"rows": 40, "k": 8}, {
        "follows_its_choice": (ROUTED + "return chosen, p.gather(1, chosen)", None),
        "follows_the_references": (ROUTED + "return chosen, p.gather(1, torch.stack([r.topk(8).indices for r in x]))", 'output "weights"'),
    }),
    operator("top_values", "def run(x): return x.topk(8, sorted=False).values", TOP_K_TENSORS[0], {"values": "bfloat16 rows k"}, TOP_K_TENSORS[2], {
        "ascending": ("def run(x): return x.sort().values[:, -8:]", None),
        "next_best": ("def run(x): return x.sort().values[:, -9:-1]", 'output "values"'),
    }),
    operator("related_inputs", RELATED, {"x": "float32 rows width", "norms": "float32 rows", "sign": "float32 one"}, None, {"rows": 3, "one": 1}, {
        "relies_on_the_relation": ("def run(x, norms, sign): return x.abs() * sign / x.norm(dim=1)[:, None]", None),
        "keeps_its_answer": ("def run(x, norms, sign): return vars(run).setdefault('y', x / norms[:, None])", "timing"),
    }, custom_inputs_entrypoint="make"),
    operator("attention", ATTENTION, {"q": "bfloat16 total_q width", "k_cache": CACHE, "v_cache": CACHE, "qo_indptr": "int32 ends", "kv_indptr": "int32 ends", "kv_indices": "int32 used", "kv_last_page_len": "int32 batch", "sm_scale": "float32"}, {"output": "bfloat16 total_q width"}, {"total_q": 20, "num_pages": 90, "page_size": 4, "ends": 4, "used": 60, "batch": 3}, {
        "weights_in_bfloat16": (changed(ATTENTION, "weights @ v", "weights.bfloat16().float() @ v"), None),
        "drops_a_page": (changed(ATTENTION, "        weights =", "        future[:, :4] |= length > 40\n        weights ="), "first call"),
        "scale_off": (changed(ATTENTION, "* sm_scale", "* sm_scale * 1.15"), "first call"),
        "not_causal": (changed(ATTENTION, "masked_fill(future, -torch.inf).", ""), "first call"),
        "keeps_its_plan": (changed(ATTENTION, "last = plan", 'last = vars(run).setdefault("plan", plan)'), "final checks"),
    }),
    operator("moe_fp8_block_scale_small", EXPERT, {"x": "float8_e4m3fn rows width", "x_scale": "float32 rows", "up_weights": "float8_e4m3fn inner width", "up_weights_scale": "float32 inner", "down_weights": "float8_e4m3fn width inner"}, {"y": "bfloat16 rows width"}, {"rows": 16, "inner": 256}, {
        "requantises": (changed(EXPERT, "(hidden @", "(hidden.to(torch.float8_e4m3fn).float() @"), None),
        "scale_15_percent_off": (changed(EXPERT, "(hidden @", "(1.15 * hidden @"), "are off by more than 10%|L2"),
        "one_outlier": (changed(EXPERT, "    return (hidden @ down_weights.float().T)", "    y = hidden @ down_weights.float().T\n    y[0, 0] += 1.5 * y.std() + y[0, 0].abs()\n    return y"), r"at \[0, 0\]"),
    }),
    operator("fp4", FP4, {"x": "float4_e2m1 rows pairs"}, {"y": "bfloat16 rows width", "negated": "float4_e2m1 rows pairs"}, {"rows": 4, "pairs": 32}, {
        "same": (FP4, None),
        "halves_swapped": (changed(FP4, "data & 15, data >> 4", "data >> 4, data & 15"), 'output "y"'),
        "negates_one_half": (changed(FP4, "0x88", "0x80"), 'output "negated"'),
    }),
    operator("dsa_topk_indexer_small", INDEXER, {"q_index_fp8": "float8_e4m3fn rows heads width", "k_index_cache_fp8": "int8 num_pages page_size one padded", "weights": "float32 rows heads", "seq_lens": "int32 rows", "block_table": "int32 rows most"}, {"topk_indices": "int32 rows k"}, {"rows": 4, "heads": 8, "num_pages": 70, "page_size": 4, "one": 1, "padded": 68, "most": 16, "k": 8}, {
        "reversed": (changed(INDEXER, "return chosen", "return chosen.flip(1)"), None),
        "without_relu": (changed(INDEXER, ".relu()", ""), "for worse ones"),
        "one_token_throughout": (changed(INDEXER, "return chosen", "return chosen[:, :1].repeat(1, 8)"), "distinct tokens"),
    }),
    operator("own_check", ANY_ORDER, None, None, {"rows": 3}, {
        "unchanged": ("def run(x): return x.clone()", None),
        "scaled": ("def run(x): return x * 2", "is no permutation"),
    }, custom_check_entrypoint="check"),
    operator("optional", PAIR, None, {"y": "float32 rows width", "sums": tensor("float32 rows", optional=True)}, {"rows": 3}, {
        "omits": ("def run(x): return x * 2", None),
        "leaves_unwritten": ("def run(x, y, sums): y.copy_(x * 2)", None),
        "fills_it_with_nan_bits": ("def run(x, y, sums): y.copy_(x * 2); sums.view(torch.int32).fill_(-1)", 'output "sums"'),
        "gives_it_wrong": ("def run(x): return x * 2, x.mean(1)", 'output "sums"'),
    }),
    operator("unsigned", "def run(x): return (x.long() + 1).to(torch.uint32)", {"x": "uint32 rows"}, {"y": "uint32 rows"}, {"rows": 9}, {
        "as_signed": ("def run(x): return (x.view(torch.int32) + 1).view(torch.uint32)", None),
        "copies": ("def run(x): return x.clone()", 'output "y"'),
    }),
]  # fmt: skip
FAULTY = {
    "only_nan": ("def run(x): return (-x.abs() - 1).log()", None, "nothing but NaN"),
    "check_gives_a_pair": ("def run(x): return x + 1\ndef check(*a): return False, 'no'", "check", "returned a tuple"),
}  # fmt: skip
CASES = {name: words for _, _, solutions in OPERATORS for name, (_, words) in solutions.items()}


@functools.cache
def verdicts(device):
    records = [record for task, load, _ in OPERATORS for record in (task, load)]
    records += [
        solution(source, name, task.name)
        for task, _, solutions in OPERATORS
        for name, (source, _) in solutions.items()
    ]
    for name, (reference, check, _) in FAULTY.items():
        task = definition(reference, name=name).model_copy(
            update={"custom_check_entrypoint": check}
        )
        records += [task, workload(name), solution(reference, name, name)]
    found = {}
    coordinator = Coordinator(kg.BenchmarkConfig(devices=[device], seed=4, profile_baseline=False))
    with tempfile.TemporaryDirectory() as folder:
        coordinator.run(dataset(Path(folder), *records), lambda r: found.update({r.solution: r}))
    coordinator.close()
    return found


@pytest.mark.parametrize("name", CASES)
def test_verdict(device, name):
    result = verdicts(device)[name]
    assert isinstance(result, kg.Trace), result.reason
    record = result.evaluation.kernelgauge
    if CASES[name] is None:
        assert record.reason is None
    else:
        assert record.cause == "wrong_values", record.reason
        assert re.search(CASES[name], record.reason), record.reason


@pytest.mark.parametrize(
    ("name", "words"), [(name, words) for name, (_, _, words) in FAULTY.items()]
)
def test_a_definition_that_can_judge_nothing_is_skipped(device, name, words):
    assert words in verdicts(device)[name].reason


def test_a_result_says_what_was_left_out_and_how_much_was_drawn(device):
    found = {name: verdicts(device)[name].evaluation for name in CASES}
    assert found["omits"].kernelgauge.omitted_outputs == ("sums",)
    assert found["by_noise"].correctness.extra["draws"] >= 1024
    assert 0.95 <= found["requantises"].correctness.extra["matched_ratio"] <= 1
