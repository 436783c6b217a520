"""The one contract between the service and an engine, at the level of OpenAI's API."""

from collections.abc import AsyncGenerator, Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, msgpack

from orchestrator.spec.generation import EngineStats

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

Json = dict[str, Any]
Progress = Callable[[str], None]


class EngineLostError(Exception):
    """The engine can serve no more. The message is the cause."""


class _Light(Struct, array_like=True, gc=False):
    """Made, sent or kept for every token, where a named tuple and pickle would cost the most."""


class Sent(_Light):
    """Part of one choice that the client has, and so what another replica must go on from.

    `prompt_ids` comes once, if the engine needs it to resume; `obstacle` says why it never can.
    `retracted` takes back that many earlier tokens, whose text the client never got.
    """

    choice: int
    token_ids: tuple[int, ...] = ()
    text: str = ""
    finished: bool = False
    reasoning: str = ""
    prompt_ids: tuple[int, ...] = ()
    obstacle: str = ""
    retracted: int = 0


class Call(NamedTuple):
    """One request. `id` and `created` go into the response. With `sent`, it resumes a stream."""

    id: str
    route: str
    body: Json
    created: int = 0
    sent: tuple[Sent, ...] = ()

    def sent_by_choice(self) -> dict[int, Sent]:
        parts: dict[int, list[Sent]] = {}
        for part in self.sent:
            parts.setdefault(part.choice, []).append(part)
        return {choice: _joined(own) for choice, own in parts.items()}


class Order(NamedTuple):
    """A call on its way to a replica, with the body as the client sent it."""

    id: str
    route: str
    body: bytes
    created: int
    sent: tuple[Sent, ...]


def _joined(parts: list[Sent]) -> Sent:
    token_ids: list[int] = []
    for part in parts:
        token_ids[len(token_ids) - part.retracted :] = part.token_ids
    return Sent(
        parts[0].choice,
        tuple(token_ids),
        "".join(part.text for part in parts),
        parts[-1].finished,
        "".join(part.reasoning for part in parts),
        next((part.prompt_ids for part in parts if part.prompt_ids), ()),
    )


class Mark(_Light):
    """`tokens` of one choice came out at `at_s`, on the replica's monotonic clock."""

    choice: int
    tokens: int
    at_s: float


class Usage(_Light):
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    queue_s: float | None


class Piece(_Light):
    """Part of an HTTP response, with the measurements behind it.

    A whole response is one piece; a stream is many, each of whole server-sent events. The last
    piece of a successful response carries `usage`; that of any other, an error's `status` and JSON.
    """

    data: bytes
    streamed: bool = False
    status: int = 200
    marks: tuple[Mark, ...] = ()
    usage: Usage | None = None
    sent: tuple[Sent, ...] = ()

    @property
    def is_last(self) -> bool:
        return self.usage is not None or self.status != 200


class Delivery(_Light):
    """Pieces of several responses, each ended by None. `sent_at_s` is on their marks' clock."""

    pieces: list[tuple[str, Piece | None]]
    sent_at_s: float

    def encode(self) -> bytes:
        return msgpack.encode(self)

    @staticmethod
    def decode(message: bytes) -> "Delivery":
        return msgpack.decode(message, type=Delivery)


@dataclass(frozen=True)
class RankInfo:
    """`pid` is None where the engine does not tell its ranks' processes apart."""

    rank: int
    pid: int | None
    node: str
    address: str
    kv_bytes: int | None


@dataclass(frozen=True)
class EngineInfo:
    """What really started. `models` are the names that it answers to."""

    ranks: tuple[RankInfo, ...] = ()
    kv_tokens: int | None = None
    models: tuple[str, ...] = ()


class Pulse(NamedTuple):
    """`work_done` changes whenever the engine takes a step, and at no other time."""

    stats: EngineStats
    work_done: Hashable


class Engine(Protocol):
    """One replica's ranks, on the placement group of the calling actor."""

    async def start(self, progress: Progress) -> EngineInfo:
        """Load the model. Raises `OrchestratorError` with the engine's own cause."""

    def generate(self, call: Call) -> AsyncGenerator[Piece]:
        """Answer a call, or refuse it with `ApiError` or a piece that carries the status.

        Closing the generator aborts the request and frees its KV. May raise `EngineLostError`.
        """

    async def pulse(self) -> Pulse: ...

    async def lost(self) -> str:
        """Wait until any rank dies, then say why."""

    async def stop(self) -> None:
        """End every rank and fail open calls. Safe at any point, and more than once."""
