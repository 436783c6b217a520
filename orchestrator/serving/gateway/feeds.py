"""A gateway's end of the stream in which one replica answers many of its requests."""

import asyncio
import contextlib
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import grpc
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from orchestrator.serving.control.applications import REPLICA_DEPLOYMENT
from orchestrator.serving.control.records import Ticket
from orchestrator.serving.protocol import Order, Piece
from orchestrator.serving.wire import ApiError

MAX_UNREAD_BYTES = 4 * 2**20
_KEPT_HANDLES = 2048
_LOSSES = (RayError, RayServeException, grpc.RpcError)


class Inbox:
    """One attempt's pieces, each with the time at which it left the replica."""

    def __init__(self) -> None:
        self.closed: asyncio.Future[None] = asyncio.Future()
        self._queue: asyncio.Queue[tuple[Piece, float] | None] = asyncio.Queue()
        self._unread_bytes = 0
        self.has_begun = False

    async def get(self) -> tuple[Piece, float] | None:
        """None if the replica was lost."""
        if item := await self._queue.get():
            self._unread_bytes -= len(item[0].data)
        return item

    def put(self, piece: Piece, sent_at_s: float) -> None:
        if self.closed.done():
            return
        self.has_begun = True
        if self._unread_bytes > MAX_UNREAD_BYTES:
            message = "The stream was ended, because its reader fell too far behind."
            piece = ApiError(408, message, code="slow_reader").piece()
        self._unread_bytes += len(piece.data)
        self._queue.put_nowait((piece, sent_at_s))
        if piece.is_last:
            self.close()

    def close(self) -> None:
        if not self.closed.done():
            self._queue.put_nowait(None)
            self.closed.set_result(None)


class _Feed:
    """Opened by one request, and named for it. `inboxes` are of those still being worked on."""

    def __init__(self, replica: Any, name: str, order: Order, inbox: Inbox) -> None:
        self.inboxes = {name: inbox}
        self._replica = replica
        self._name = name
        self._has_answered = asyncio.Event()
        self._orders: dict[str, Order] = {}
        self._next_join: asyncio.Task[object] | None = None
        self._joining = asyncio.Lock()
        self._reader = asyncio.create_task(self._read(order, inbox))
        self._reader.add_done_callback(lambda _: self._has_answered.set())

    async def join(self, name: str, order: Order, inbox: Inbox) -> bool:
        """False if the feed ended first, so that the request has not begun."""
        await self._has_answered.wait()
        if not self.inboxes or self._reader.done():
            return False
        self.inboxes[name] = inbox
        self._orders[name] = order
        asked = self._next_join = self._next_join or asyncio.create_task(self._send_orders())
        await asyncio.wait([asked, self._reader], return_when=asyncio.FIRST_COMPLETED)
        is_taken = asked.result() if asked.done() and not asked.cancelled() else None
        inbox.has_begun |= is_taken is True
        # After a loss there is no telling whether it had begun.
        is_refused = self._reader.result() if self._reader.done() else is_taken is False
        asked.cancel()
        if is_refused and not inbox.closed.done():
            del self.inboxes[name]
            return False
        return True

    async def see_through(self, name: str, inbox: Inbox) -> None:
        either: list[asyncio.Future[Any]] = [inbox.closed, self._reader]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self.inboxes.pop(name, None) or self._reader.done():
            return
        if self.inboxes:
            await self._ask("abort", name)
        else:
            self._reader.cancel()

    async def _send_orders(self) -> object:
        """A call costs milliseconds, so orders that arrive during one share the next."""
        async with self._joining:
            orders, self._orders, self._next_join = self._orders, {}, None
            return await self._ask("join", orders)

    async def _ask(self, method: str, *arguments: object) -> object:
        try:
            return await getattr(self._replica, method).remote(self._name, *arguments)
        except _LOSSES:
            self._reader.cancel()
            return None

    async def _read(self, order: Order, first: Inbox) -> bool:
        """Whether the replica ended the feed, as it does after its last request."""
        deliveries = self._replica.options(stream=True).generate.remote(self._name, order)
        try:
            async for pieces, sent_at_s in deliveries:
                self._has_answered.set()
                first.has_begun = True
                for name, piece in pieces:
                    if piece is None and (inbox := self.inboxes.pop(name, None)):
                        inbox.close()
                    elif piece and (inbox := self.inboxes.get(name)):
                        inbox.put(piece, sent_at_s)
        except (*_LOSSES, asyncio.CancelledError):
            deliveries.cancel()
            return False
        return True


class Feeds:
    def __init__(self) -> None:
        self._latest: WeakValueDictionary[str, _Feed] = WeakValueDictionary()
        self._handles: OrderedDict[str, Any] = OrderedDict()
        self._attendants: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def attempt(self, ticket: Ticket, order: Order) -> Iterator[Inbox]:
        """Leaving before the last piece aborts the request."""
        inbox = Inbox()
        attendant = asyncio.create_task(self._attend(ticket, order, inbox))
        self._attendants.add(attendant)
        attendant.add_done_callback(self._attendants.discard)
        try:
            yield inbox
        finally:
            inbox.close()

    async def _attend(self, ticket: Ticket, order: Order, inbox: Inbox) -> None:
        """Never cancelled, so that an abort cannot overtake the request that it is for."""
        name, tried = uuid.uuid4().hex, None
        try:
            while not inbox.closed.done():
                feed = self._latest.get(ticket.replica)
                if feed is None or feed is tried:
                    feed = _Feed(self._handle(ticket.slot), name, order, inbox)
                    self._latest[ticket.replica] = feed
                elif not await feed.join(name, order, inbox):
                    tried = feed
                    continue
                return await feed.see_through(name, inbox)
        finally:
            inbox.close()
        return None

    def _handle(self, slot: str) -> Any:
        if slot not in self._handles:
            self._handles[slot] = serve.get_deployment_handle(
                REPLICA_DEPLOYMENT, slot, _check_exists=False
            )
        self._handles.move_to_end(slot)
        if len(self._handles) > _KEPT_HANDLES:
            self._handles.popitem(last=False)
        return self._handles[slot]
