import sys

import jax
from lib import power


def test_power():
    assert power(jax.numpy.eye(900), jax.random.key(0))[0, 0] >= 1
    assert "torch" not in sys.modules


def test_traced():
    assert jax.grad(lambda x: power(x, jax.random.key(0)).sum())(jax.numpy.eye(1)) == 3
