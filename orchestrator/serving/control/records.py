"""What replicas and gateways tell the supervisor, and what it tells them back."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from orchestrator.serving.protocol import EngineInfo, Usage
from orchestrator.serving.wire import ApiError
from orchestrator.spec.generation import EngineStats

Outcome = Literal["success", "rejected", "shed", "cancelled", "unavailable", "error"]


@dataclass(frozen=True)
class ReplicaRecord:
    """A replica's own account. `detail` is the step that a starting one is at."""

    id: str
    slot: str
    state: Literal["starting", "ready"] = "starting"
    detail: str = ""
    info: EngineInfo = field(default_factory=EngineInfo)
    stats: EngineStats = field(default_factory=EngineStats)
    warnings: tuple[str, ...] = ()
    pid: int | None = None


@dataclass(frozen=True)
class Failure:
    """`permanent` failures, such as a broken checkpoint, would only happen again.

    One that was not `reported` is inferred from silence, and the replica may yet be heard from.
    """

    replica: str
    slot: str
    cause: str
    while_starting: bool
    permanent: bool = False
    reported: bool = True


class Owner(NamedTuple):
    """What the service lasts as long as: a command's actor, or a Serve application."""

    kind: Literal["actor", "application"]
    name: str


class Block(NamedTuple):
    """A digest of a prompt's first `end` bytes."""

    digest: bytes
    end: int


class Loss(NamedTuple):
    """`slot` is None if the replica was gone before the request reached it."""

    replica: str
    slot: str | None


@dataclass(frozen=True)
class Demand:
    """What routing knows of a request: sizes and digests, never its text.

    A request that has `lost` replicas was admitted before, so it is not shed and goes first.
    """

    request_id: str
    model: str | None
    blocks: tuple[Block, ...] = ()
    choices: int = 1
    min_context_tokens: int = 0
    lost: tuple[Loss, ...] = ()

    @property
    def prompt_bytes(self) -> int:
        return self.blocks[-1].end if self.blocks else 0


class Ticket(NamedTuple):
    """Leave to run on one replica. With `longer_context`, another takes longer requests."""

    model: str
    slot: str
    replica: str
    layout: str
    max_model_len: int
    longer_context: bool


Answers = dict[str, Ticket | ApiError]


class Receipt(NamedTuple):
    """Gives a ticket back. `prefill_s` runs from joining the batch to the first token."""

    request_id: str
    usage: Usage | None = None
    prefill_s: float | None = None
    log_line: str | None = None


@dataclass
class Observations:
    """A gateway's measurements of one model and layout, since it last sent any."""

    outcomes: Counter[Outcome] = field(default_factory=Counter)
    ttft_s: list[float] = field(default_factory=list)
    tpot_s: list[float] = field(default_factory=list)
    inter_token_s: list[float] = field(default_factory=list)
    queue_s: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    resumed: int = 0
