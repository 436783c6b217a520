"""How a model is spread over devices. A layout means the same on every engine."""

import re
from dataclasses import asdict, dataclass, fields

from orchestrator.spec.errors import BadInputError


@dataclass(frozen=True, order=True)
class Layout:
    """Degrees of parallelism.

    `tp`, `dp`, `pp` and `replicas` add devices; `dcp` and `ep` re-divide the ones already there.
    A layout that breaks a rule can still be built, so that a plan can list it as rejected.
    """

    tp: int = 1
    dcp: int = 1
    dp: int = 1
    ep: int = 1
    pp: int = 1
    replicas: int = 1

    def __post_init__(self) -> None:
        for name, degree in vars(self).items():
            if type(degree) is not int or degree < 1:
                raise BadInputError(f"{name} must be a whole number of 1 or more, not {degree!r}.")

    @property
    def ranks(self) -> int:
        """Ranks, and so devices, in one replica."""
        return self.tp * self.dp * self.pp

    @property
    def devices(self) -> int:
        return self.ranks * self.replicas

    @property
    def label(self) -> str:
        """One replica's degrees in full, as metrics carry them."""
        return f"tp={self.tp},dcp={self.dcp},dp={self.dp},ep={self.ep},pp={self.pp}"

    def __str__(self) -> str:
        """The short form that `--layout` takes."""
        named = (f"{name}={n}" for name, n in asdict(self).items() if n > 1 or name == "tp")
        return ",".join(named)

    def broken_rule(self) -> str | None:
        """Why no engine could run this layout, whatever the model."""
        if self.tp % self.dcp:
            return f"dcp={self.dcp} must divide tp={self.tp}"
        if (self.tp * self.dp) % self.ep:
            return f"ep={self.ep} must divide tp × dp = {self.tp * self.dp}"
        return None


def parse_degrees(text: str) -> dict[str, int]:
    """Read `tp=8,dcp=4` into the degrees that it names."""
    known = [field.name for field in fields(Layout)]
    degrees: dict[str, int] = {}
    for part in re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", text.lower()).strip(", \t\r\n")):
        match = re.fullmatch(r"([a-z]+)=([0-9]{1,9})", part)
        if not match or match[1] not in known:
            raise BadInputError(
                f"Cannot read {part!r} in the layout {text!r}. "
                f"Write it like tp=8,dcp=4, with any of {', '.join(known)}."
            )
        if match[1] in degrees:
            raise BadInputError(f"The layout {text!r} names {match[1]} twice. Keep one.")
        degrees[match[1]] = int(match[2])
    return degrees
