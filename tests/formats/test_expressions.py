import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgauge.errors import InputError
from kernelgauge.formats.expressions import NoValue, Operand, value_of

NAMES = {"n": 6, "ends": Operand((3,), lambda: numpy.array([0, 2, 6])), "x": Operand((6, 4))}
ARITHMETIC = st.recursive(
    st.sampled_from(["n", "1", "2", "7", "0", "0.5"]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "//", "%", "<", "==", "and", "or"]), inner),
    max_leaves=8,
)  # fmt: skip


@pytest.mark.parametrize(
    "source",
    ["n == ends[-1].item()", "x.shape[0] == len(x) == n", "0 < n % 4 <= 2 ** 1", "all(ends[1:] > ends[:-1])", "x.shape == (n, 4) and n in [2, 6]", "not ends.max() > n"],
)  # fmt: skip
def test_constraints_that_hold(source):
    assert value_of(source, NAMES)
    assert not value_of(f"not ({source})", NAMES)


@given(ARITHMETIC.filter(lambda source: "and" not in source and "or" not in source))
def test_arithmetic_is_pythons(source):
    try:
        wanted = eval(source, {"n": 6})
    except ZeroDivisionError:
        with pytest.raises(InputError, match="has no value"):
            value_of(source, NAMES)
    else:
        assert value_of(source, NAMES) == wanted


@pytest.mark.parametrize(
    "source",
    ["__import__('os').getpid()", "n.__class__", "ends.tofile()", "(lambda: 1)()", "9 ** 9 ** 9", "[0] * 10 ** 12", "[i for i in ends]", "-" * 999 + "n", "n\0", "'a'"],
    ids=range(10),
)  # fmt: skip
def test_nothing_else_is_evaluated(source):
    with pytest.raises(InputError):
        value_of(source, NAMES)


def test_values_that_are_not_recorded_are_told_apart():
    with pytest.raises(NoValue):
        value_of("x[0, 0] > 0", NAMES)


@given(st.text("nx ends[]().,:-+*/%<=0129", max_size=12))
def test_any_text_gives_a_value_or_our_own_error(source):
    try:
        assert value_of(source, NAMES) is not None
    except InputError as error:
        assert "; " in str(error) or isinstance(error, NoValue)
