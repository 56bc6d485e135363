"""The sampling test's false alarms and its power, on draws from known distributions."""

import pytest
import torch

from kernelgauge.checking import sampling
from kernelgauge.checking.sampling import CONVENTIONS, Convention, fault_in, likely_conventions

USUAL = Convention(top_k_first=True, keeps_crossing=True)


def weights(probs, k, p, convention=USUAL):
    """One row at a time, and in no way as the code under test does it."""
    kept = torch.zeros_like(probs)
    for row, out in zip(probs.tolist(), kept, strict=True):
        order = sorted(range(len(row)), key=lambda token: -row[token])[: k or None]
        limit, total = p * (sum(row[t] for t in order) if convention.top_k_first else 1), 0
        for token in order:
            ahead = 0 if convention.keeps_crossing else row[token]
            if total and p < 1 and total + ahead > limit:
                break
            out[token], total = row[token], total + row[token]
    return kept


def draws(seed, k, p, sampler=weights, rows=4, calls=256, sets=8, levels=None):
    generator = torch.Generator().manual_seed(seed)
    batches = []
    for _ in range(sets):
        logits = 2 * torch.randn(rows, 200, generator=generator)
        probs = (logits.round() if levels else logits).softmax(1)
        tokens = torch.multinomial(sampler(probs, k, p), calls, True, generator=generator).T
        batches.append(({"probs": probs, "top_k": k, "top_p": p}, tokens))
    return batches, generator


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(("k", "p"), [(0, 1), (1, 1), (20, 1), (0, 0.9), (0, 0), (20, 0.7)])
def test_a_right_sampler_passes(k, p, ties):
    batches, generator = draws(k, k, p, levels=ties)
    assert fault_in(batches, [USUAL], generator) is None


def test_false_alarms_are_no_more_frequent_than_stated(monkeypatch):
    monkeypatch.setattr(sampling, "FALSE_ALARMS", 0.1)
    tries = [draws(seed, 20, 0.8, rows=2, calls=64, sets=2) for seed in range(100)]
    assert sum(bool(fault_in(batches, [USUAL], generator)) for batches, generator in tries) <= 10


def one_row_greedy(probs, k, p):
    kept = weights(probs, k, p)
    kept[-1] = weights(probs, 1, 1)[-1]
    return kept


@pytest.mark.parametrize(
    ("p", "sampler"),
    [
        (1, lambda probs, k, p: weights(probs, k + 1, p)),
        (1, lambda probs, k, p: weights(probs, k - 1, p)),
        (1, lambda probs, k, p: weights(probs, k, p) ** 1.15),
        (1, lambda probs, k, p: (weights(probs, k, p) > 0).float()),
        (1, lambda probs, k, p: weights(probs, k, p) * torch.linspace(1, 0.5, 200)),
        (1, one_row_greedy),
        (0.8, lambda probs, k, p: weights(probs, k, p + 0.02)),
        (0.8, lambda probs, k, p: weights(probs, k, p, Convention(True, False))),
        (0.8, lambda probs, k, p: weights(probs, k, p, Convention(False, True))),
    ],
    ids=["k+1", "k-1", "temperature", "uniform", "by position", "one row", "p+0.02", "no crossing", "joint"],
)  # fmt: skip
def test_a_wrong_sampler_fails_within_the_usual_draws(p, sampler):
    batches, generator = draws(0, 20, p, sampler)
    assert fault_in(batches, [USUAL], generator)


@pytest.mark.parametrize("token", [-1, 200, 2**62])
def test_a_number_that_is_no_token_fails(token):
    batches, generator = draws(0, 0, 1)
    batches[3][1][5, 2] = token
    assert fault_in(batches, [USUAL], generator) == f" at [2]: drew {token}, which is no token"


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_the_references_draws_tell_its_convention(convention):
    batches, generator = draws(1, 10, 0.6, lambda *given: weights(*given, convention), calls=64)
    assert likely_conventions(batches, generator) == [convention]
