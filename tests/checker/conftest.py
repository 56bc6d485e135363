import pytest
import torch

import kernelgauge as kg


@pytest.fixture(scope="package")
def checker(device):
    """Warm, and shared by all of these tests."""
    with kg.Checker(device=device) as checker:
        with pytest.MonkeyPatch.context() as patch:
            if device == "cpu":
                patch.setenv("TRITON_INTERPRET", "1")
            assert checker.check(torch.neg, torch.neg, inputs=lambda: [torch.randn(9)])
        yield checker
