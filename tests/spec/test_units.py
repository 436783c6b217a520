import pytest

from orchestrator.spec.errors import BadInputError
from orchestrator.spec.units import parse_bytes, parse_count, show_bytes, show_count, show_rate


@pytest.mark.parametrize(
    "text", ["128k", "128K", " 128 k", "131072", "131,072", "131_072", "0.125m"]
)
def test_counts_as_people_write_them(text):
    assert parse_count(text, "--input-len") == 131072


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2**31), ("2G", 2**31), ("2 GB", 2 * 10**9), ("1e6", 10**6)]
)
def test_only_a_unit_ending_in_a_plain_b_is_decimal(text, size):
    assert parse_bytes(text, "memory") == size


@pytest.mark.parametrize("text", ["", "-1", "1.5", "1,5", "12q", "inf", "nan", "9" * 5000, "٣"])
def test_an_unreadable_count_names_its_option(text):
    with pytest.raises(BadInputError, match="--input-len"):
        parse_count(text, "--input-len")


def test_sizes_are_shown_in_the_largest_unit_that_they_fill():
    assert [show_count(n) for n in (999, 999_499, 999_500, 397e9)] == ["999", "999k", "1M", "397B"]
    assert [show_bytes(n) for n in (1023, 1024, 3 << 29)] == ["1023 bytes", "1.0 KiB", "1.5 GiB"]


def test_a_large_rate_has_no_exponent():
    rates = [show_rate(rate) for rate in (0.25, 19.84, 999.4, 999.6, 1457.2)]
    assert rates == ["0.25", "19.8", "999", "1,000", "1,457"]
