"""A gateway's end of the stream in which one replica answers many of its requests."""

import asyncio
import contextlib
import uuid
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import grpc
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from orchestrator.serving.control.applications import REPLICA_DEPLOYMENT
from orchestrator.serving.control.records import Ticket
from orchestrator.serving.protocol import Delivery, Order, Piece
from orchestrator.serving.wire import ApiError

MAX_UNREAD_BYTES = 4 * 2**20
_KEPT_HANDLES = 2048
_LOSSES = (RayError, RayServeException, grpc.RpcError)


class Inbox:
    """One attempt's pieces, each with the time at which it left the replica."""

    def __init__(self) -> None:
        self.closed: asyncio.Future[None] = asyncio.Future()
        self._unread: deque[tuple[Piece, float]] = deque()
        self._news: asyncio.Future[None] | None = None
        self._unread_bytes = 0
        self.has_begun = False

    async def get(self) -> tuple[Piece, float] | None:
        """None if the replica was lost."""
        if not self._unread and not self.closed.done():
            self._news = self.closed.get_loop().create_future()
            await self._news
        if not self._unread:
            return None
        item = self._unread.popleft()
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
        self._unread.append((piece, sent_at_s))
        self._wake_reader()
        if piece.is_last:
            self.close()

    def close(self) -> None:
        if not self.closed.done():
            self.closed.set_result(None)
            self._wake_reader()

    def _wake_reader(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)


class _Feed:
    """Named for the request that opens it. `inboxes` are of those still being worked on."""

    def __init__(self, replica: Any, name: str, order: Order, inbox: Inbox) -> None:
        self.inboxes = {name: inbox}
        self._replica = replica
        self._name = name
        self._has_answered = asyncio.Event()
        self._first_orders: dict[str, Order] | None = {name: order}
        self._orders: dict[str, Order] = {}
        self._next_join: asyncio.Task[object] | None = None
        self._joining = asyncio.Lock()
        self._reader = asyncio.create_task(self._read(self._first_orders))
        self._reader.add_done_callback(lambda _: self._has_answered.set())

    async def join(self, name: str, order: Order, inbox: Inbox) -> bool:
        """False if the feed ended first, so that the request has not begun."""
        if self._first_orders is not None:
            self._first_orders[name], self.inboxes[name] = order, inbox
            return True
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
            await self._has_answered.wait()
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

    async def _read(self, orders: dict[str, Order]) -> bool:
        """Whether the replica ended the feed, as it does after its last request."""
        self._first_orders = None
        messages = self._replica.options(stream=True).generate.remote(self._name, orders)
        try:
            async for message in messages:
                self._hand_out(Delivery.decode(message))
        except (*_LOSSES, asyncio.CancelledError):
            messages.cancel()
            return False
        return True

    def _hand_out(self, delivery: Delivery) -> None:
        if not self._has_answered.is_set():
            self._has_answered.set()
            for first in self.inboxes.values():
                first.has_begun = True
        for name, piece in delivery.pieces:
            if piece is None and (inbox := self.inboxes.pop(name, None)):
                inbox.close()
            elif piece and (inbox := self.inboxes.get(name)):
                inbox.put(piece, delivery.sent_at_s)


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
