import pytest
import torch
from making import quieten_cores

import kernelgauge as kg


@pytest.fixture(scope="package")
def checker(device, tmp_path_factory):
    """Warm, and shared by all of these tests."""
    with kg.Checker(device=device) as checker:
        with pytest.MonkeyPatch.context() as patch:
            if device == "cpu":
                quieten_cores(tmp_path_factory, patch)
                patch.setenv("TRITON_INTERPRET", "1")
            assert checker.check(torch.neg, torch.neg, inputs=lambda: [torch.randn(9)])
        yield checker
