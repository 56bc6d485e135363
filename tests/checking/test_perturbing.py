import pytest
import torch

from kernelgauge.checking.perturbing import AddingNoise


@pytest.mark.parametrize(
    ("values", "peak"),
    [
        ([3, 2000, 30_000], 30_000),
        ([3, -2000, -30_000], 30_000),
        ([3, -2, -65_504], 3),
        ([3, -10_000, -20_000], 3),
        ([3, -2, -torch.inf], 3),
    ],
)
def test_the_peak_has_either_sign_and_leaves_masks_out(device, values, peak):
    noise = AddingNoise(0, 0)
    noise.run(torch.neg, {"x": -torch.tensor(values, dtype=torch.float16, device=device)})
    assert noise.peak == peak
