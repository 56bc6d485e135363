"""The generated wrapper of a call that writes to its arguments."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelgauge.runtime.applying.call_wrappers import overlaps, writing

SPANS = st.tuples(st.integers(0, 12), st.integers(1, 4), st.booleans())


@given(st.lists(SPANS, min_size=1, max_size=4))
def test_it_runs_exactly_if_no_written_tensor_shares_an_element(spans):
    memory = torch.zeros(16)
    args = (0.5, *(memory[start : start + size].data for start, size, _ in spans))
    written = [at for at, span in enumerate(spans, 1) if span[2]] or [1]
    cells = [set(), *(set(range(start, start + size)) for start, size, _ in spans)]
    shares = any(cells[a] & cells[b] for a in written for b in range(len(args)) if a != b)
    sizes = [None, *(tensor.nbytes for tensor in args[1:])]
    run = writing(lambda *_: "ran", sizes, written, lambda reason: reason, returns=True)
    assert run(*args) == ("overlapping arguments" if shares else "ran")
    assert overlaps(args, written) == shares
    changed = [at for at in range(1, len(args)) if args[at]._version]
    assert changed == ([] if shares else written)


def test_what_a_kernel_returns_beside_its_destinations_is_dropped():
    run = writing(lambda x, y: y, [4, 4], [1], lambda reason: reason, returns=False)
    assert run(torch.ones(1), torch.ones(1)) is None


def test_a_kernel_may_save_what_it_has_written_for_its_backward_pass():
    def run(weight, state):
        state.data.fill_(3)
        return weight * state

    weight, state = torch.ones((), requires_grad=True), torch.zeros(())
    writing(run, [4, 4], [1], lambda reason: reason, returns=True)(weight, state).backward()
    assert weight.grad == 3
