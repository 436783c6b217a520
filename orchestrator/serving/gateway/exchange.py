"""One completion request, from its arrival to its last byte, on as many replicas as it takes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime

from pydantic_core import to_json

from orchestrator.serving.control.records import (
    Demand,
    Loss,
    Observations,
    Outcome,
    Receipt,
    Ticket,
)
from orchestrator.serving.gateway.demand import read_demand
from orchestrator.serving.gateway.feeds import Inbox
from orchestrator.serving.gateway.link import Link
from orchestrator.serving.gateway.reply import Reply
from orchestrator.serving.gateway.stopwatch import Stopwatch
from orchestrator.serving.protocol import Order, Piece, Sent, Usage
from orchestrator.serving.wire import ApiError, cannot_resume, parse_body

# Losses in a row with no new token in between. More would suggest that the request is the cause.
_FRUITLESS_LOSSES = 3
_LOSSES = 6
# Also counts replicas that were gone before the request reached them, as those of a dead node are.
_ATTEMPTS = 24
_OUTCOMES: dict[int, Outcome] = {200: "success", 429: "shed", 503: "unavailable"}


class Exchange:
    def __init__(self, link: Link, request_id: str, route: str, reply: Reply) -> None:
        self._link = link
        self._id = request_id
        self._route = route
        self._reply = reply
        self._created = int(time.time())
        self._stopwatch = Stopwatch(time.monotonic())
        self._model: str | None = None
        self._ticket: Ticket | None = None
        self._inbox: Inbox | None = None
        self._sent: list[Sent] = []
        self._resumed = 0
        self._usage: Usage | None = None

    async def run(self, read_body: Callable[[], Awaitable[bytes]]) -> None:
        """Cancel this when the client disconnects."""
        outcome: Outcome = "cancelled"
        self._link.open_requests[self._id] = self._interrupt
        try:
            try:
                last = await self._answer(await read_body())
            except ApiError as error:
                self._reply.retry_after_s = error.retry_after_s
                last = error.piece()
            outcome = _OUTCOMES.get(last.status, "rejected" if last.status < 500 else "error")
        finally:
            # Before the last byte, so that a client's next request or scrape finds this one over.
            self._finish(outcome)
        await asyncio.sleep(0)  # The receipt leaves in the event loop's next turn.
        await self._reply.send(last)

    async def _answer(self, body: bytes) -> Piece:
        """Sends every piece but the last, and returns that."""
        demand = read_demand(self._id, parse_body(body))
        self._model = demand.model
        fruitless = 0
        while True:
            ticket = self._ticket = await self._link.acquire(demand)
            sent_before = len(self._sent)
            last = await self._try(ticket, body)
            if last and last.status == 400 and ticket.longer_context and not self._sent:
                demand = replace(demand, min_context_tokens=ticket.max_model_len + 1)
            elif last:
                return last
            else:
                fruitless = 1 if len(self._sent) > sent_before else fruitless + self._had_begun
                demand = self._after_loss(demand, ticket, fruitless)

    def _after_loss(self, demand: Demand, ticket: Ticket, fruitless: int) -> Demand:
        if obstacle := next((part.obstacle for part in self._sent if part.obstacle), None):
            raise cannot_resume(obstacle)
        lost = (*demand.lost, Loss(ticket.replica, ticket.slot if self._had_begun else None))
        under_way = sum(loss.slot is not None for loss in lost)
        if fruitless >= _FRUITLESS_LOSSES or under_way >= _LOSSES or len(lost) >= _ATTEMPTS:
            message = f"{len(lost)} replicas failed while running this request, so it was given up."
            raise ApiError(502, message, code="replica_lost")
        self._observations.resumed += 1
        self._resumed += 1
        return replace(demand, lost=lost)

    async def _try(self, ticket: Ticket, body: bytes) -> Piece | None:
        """None if the replica was lost."""
        self._stopwatch.dispatched(time.monotonic())
        order = Order(self._id, self._route, body, self._created, tuple(self._sent))
        with self._link.feeds.attempt(ticket, order) as self._inbox:
            while item := await self._inbox.get():
                piece, sent_at_s = item
                self._stopwatch.record(piece, sent_at_s, time.monotonic(), self._observations)
                if piece.is_last:
                    self._usage = piece.usage
                    return piece
                self._sent += piece.sent
                await self._reply.send(piece)
        return None

    def _interrupt(self) -> None:
        if self._inbox:
            self._inbox.close()

    @property
    def _had_begun(self) -> bool:
        return bool(self._inbox and self._inbox.has_begun)

    @property
    def _observations(self) -> Observations:
        if self._ticket:
            return self._link.observations(self._ticket.model, self._ticket.layout)
        return self._link.observations(self._model, None)

    def _finish(self, outcome: Outcome) -> None:
        watch, ticket, usage = self._stopwatch, self._ticket, self._usage
        del self._link.open_requests[self._id]
        watch.finish(outcome, self._observations)
        prefill_s = None
        if watch.ttft_s is not None and watch.queue_s is not None:
            prefill_s = watch.ttft_s - watch.queue_s
        fields = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": self._id,
            "route": self._route,
            "outcome": outcome,
            "model": ticket and ticket.model,
            "replica": ticket and ticket.replica,
            "resumed": self._resumed,
            "prompt_tokens": usage and usage.prompt_tokens,
            "generated_tokens": usage and usage.generated_tokens,
            "ttft_s": watch.ttft_s and round(watch.ttft_s, 4),
        }
        receipt = Receipt(self._id, usage, prefill_s, to_json(fields).decode())
        self._link.release(receipt)
