import pytest
import torch
from making import definition

from kernelgauge.checking.variation import vary


def varied(boldly=False, **tensors):
    inputs = {name: " ".join(["float32", *"abc"[: t.dim()]]) for name, t in tensors.items()}
    return tensors | vary(
        definition(inputs=inputs), tensors, torch.Generator().manual_seed(1), boldly
    )


def test_a_page_table_stays_valid_and_goes_stale():
    offsets, pages = torch.tensor([0, 1, 4, 9]), torch.tensor([7, 3, 7, 1, 8, 2, 9, 4, -1])
    found = varied(kv_indptr=offsets, kv_indices=pages)
    assert found["kv_indptr"].tolist() == [0, 5, 8, 9]
    new = found["kv_indices"]
    assert set(new.tolist()) == set(pages.tolist()) and not new.equal(pages)
    assert (new[0], new[-1]) == (new[2], -1)


def test_sequences_keep_their_places_beside_an_integer_that_is_not_understood():
    offsets, lengths = torch.tensor([0, 1, 4]), torch.tensor([16, 3])
    found = varied(kv_indptr=offsets, last_page_len=lengths)
    assert found["kv_indptr"].equal(offsets) and found["last_page_len"].equal(lengths)


@pytest.mark.parametrize(
    "row", [[0.0, 1.0, 1.0], [0.25, 0.5, 4.0], [0.3, 0.6, 0.1], [0, -torch.inf, 0]]
)
def test_masks_powers_of_two_and_probabilities_keep_their_values(row):
    assert varied(x=torch.tensor([row]))["x"].equal(torch.tensor([row]))


def test_other_floats_change_and_keep_their_order():
    x = torch.tensor([-0.7, 0.0, 0.3, 1.9])
    found = varied(x=x)["x"]
    assert found.sign().equal(x.sign()) and found.argsort().equal(x.argsort())
    assert (found - x).abs().max() > 0.4


def test_the_bold_variation_rotates_what_is_not_in_order():
    found = varied(True, keys=torch.tensor([3, 1, 2]), edges=torch.tensor([1, 2, 3]))
    assert (found["keys"].tolist(), found["edges"].tolist()) == ([2, 3, 1], [1, 2, 3])
