import pytest
import torch

from kernelgauge.checking.perturbing import AddingNoise


@pytest.mark.parametrize(
    ("reference", "peak"),
    [
        (lambda x: x * 10_000, 10_000),
        (lambda x: (x.float() * -30_000) @ (x.float() / 1000), 30_000),
        (lambda x: (x.float() * -100) @ (x.float() * 100), 20_000),
        (lambda x: (x @ x - 10_000).masked_fill(x.triu() > 0, -65_504), 2),
        (lambda x: torch.addmm(x * -10_000, x, x), 1),
    ],
)
def test_a_products_peak_has_either_sign_and_masks_do_not_count(device, reference, peak):
    noise = AddingNoise(0, 0)
    noise.run(reference, {"x": torch.ones(2, 2, dtype=torch.float16, device=device)})
    assert noise.peak == peak
