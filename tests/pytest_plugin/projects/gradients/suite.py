import os

import lib
import torch

DEVICE = os.environ["DEVICE"]


def leaf():
    return torch.randn(32, 8, device=DEVICE, requires_grad=True)


def test_sum_of_softmax():
    lib.softmax(leaf()).sum().backward()


def test_saved_tensor_is_overwritten():
    x = leaf()
    y = lib.square(x)
    assert x.grad is None and not lib.backward_calls
    y.sum().backward()
    assert torch.equal(x.grad, 2 * x) and lib.backward_calls == ["once"]


def test_no_backward():
    lib.copy(leaf())


def test_bias_before_a_norm():
    net = lib.Net().to(DEVICE)
    net(leaf())
    assert net.linear.weight.grad is None


def test_inputs_that_depend_on_each_other():
    residual = leaf()
    lib.scale_add(lib._Square.apply(residual), leaf(), residual).sum().backward()
    assert residual.grad is not None


def test_in_place():
    lib.multiply_(leaf() * 1, leaf())


def test_hook():
    x, seen = leaf(), []
    x.register_hook(seen.append)
    lib.scale_add(x, 2 * torch.ones_like(x).detach(), 0).sum().backward()
    assert len(seen) == 1
