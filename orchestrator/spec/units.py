"""Sizes as people write them, in and out."""

import re
from decimal import Decimal

from orchestrator.spec.errors import BadInputError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_QUANTITY = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?(?:e\+?[0-9]{1,2})?) *([a-z]*)", re.I)
_THOUSANDS = re.compile(r"(?<=[0-9])[,_](?=[0-9]{3}(?![0-9]))")
_COUNT_UNITS = {"": 1, "k": KIB, "m": MIB}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def parse_count(text: str, what: str) -> int:
    """Reads a count. `128k` is 131,072, as context lengths are quoted."""
    return _parse(text, what, _COUNT_UNITS, "8192 or 128k")


def parse_bytes(text: str, what: str) -> int:
    """Reads a size. `2GiB`, `2Gi` and `2G` are binary; `2GB` is decimal."""
    return _parse(text, what, _BYTE_UNITS, "1073741824, 512MiB or 2GiB")


def show_bytes(count: float) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(count) >= unit:
            return f"{count / unit:,.1f} {name}"
    return f"{count:.0f} bytes"


def show_count(count: float) -> str:
    """A count for people. Three figures, in powers of 1000."""
    for unit, name in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= unit * 0.9995:
            return f"{count / unit:.3g}{name}"
    return f"{count:.0f}"


def show_ms(time_ms: float) -> str:
    """A latency for people, in seconds once milliseconds would take six figures."""
    if time_ms >= 99_999.5:
        return f"{time_ms / 1e3:,.0f} s"
    return f"{time_ms:,.{1 if time_ms < 99.95 else 0}f} ms"


def show_rate(rate: float) -> str:
    """A rate for people. Three figures, or from 1,000 on a whole number."""
    return f"{rate:,.0f}" if rate >= 999.5 else f"{rate:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _parse(text: str, what: str, units: dict[str, int], examples: str) -> int:
    match = _QUANTITY.fullmatch(_THOUSANDS.sub("", text.strip()))
    if match and (unit := units.get(match[2].lower())):
        value = Decimal(match[1]) * unit
        if unit > 1 or value == int(value):
            return int(value)
    raise BadInputError(f"Cannot read {what} {text[:40]!r}. Write a whole number like {examples}.")
