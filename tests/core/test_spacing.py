import pytest
from hypothesis import given
from hypothesis import strategies as st

from echotorch.core.errors import InputError
from echotorch.core.spacing import parse_spacing

SIZES = st.integers(1, 999).map(lambda size: size / 1000)


@given(SIZES, SIZES, st.sampled_from(".,"), st.sampled_from(["x", " X ", "\xd7", ";", ", ", " ", "\xa0"]))
def test_parses_both_decimal_marks_with_any_separator(x, y, decimal_mark, separator):
    first, second = (str(size).replace(".", decimal_mark) for size in (x, y))
    assert parse_spacing(f"{first}{separator}{second}") == (x, y)
    assert parse_spacing(f" {first}\xa0mm ") == x


@pytest.mark.parametrize(("text", "size"), [("0.3,0.15", (0.3, 0.15)), ("1,2", 1.2), ("3,0E-01", 0.3)])
def test_comma_is_separator_only_with_decimal_point(text, size):
    assert parse_spacing(text) == size


@pytest.mark.parametrize("text", ["", "0", "-1", "nan", "1e999", "0.03 cm", "0,3,0,15", "1x2x3", "1,1"])
def test_invalid_spacing_raises_input_error(text):
    with pytest.raises(InputError, match="ambiguous" if text == "1,1" else "spacing must be"):
        parse_spacing(text)
