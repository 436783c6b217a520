"""The gateway's routes and feeds, with the supervisor and Serve's transport left out."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import pytest
from ray.exceptions import RayError

from orchestrator.serving.control.records import Demand, Receipt, Ticket
from orchestrator.serving.gateway.access import Access
from orchestrator.serving.gateway.demand import read_demand
from orchestrator.serving.gateway.feeds import MAX_UNREAD_BYTES, Inbox
from orchestrator.serving.gateway.link import Link
from orchestrator.serving.gateway.routes import Routes
from orchestrator.serving.options import Endpoint
from orchestrator.serving.protocol import Order, Piece, Usage
from orchestrator.serving.replica.feed import Feed
from orchestrator.serving.wire import END_OF_STREAM, ApiError, event

pytestmark = pytest.mark.anyio

TICKET = Ticket("model", "slot", "replica", "tp=1", 100, False)
TOKEN = Piece(event({"token": 1}), streamed=True)
END = Piece(END_OF_STREAM, streamed=True, usage=Usage(1, 0, 1, 0))


class Service:
    """A supervisor and one replica, which answers each request with `pieces()`."""

    def __init__(self, pieces):
        self.mail, self.opened, self.joins, self.aborted = [], [], 0, []
        self.is_reachable, self.has_room, self._pieces = True, True, pieces
        self.link = Link(self._actor("post", "wait", "report"))
        replica = self._actor("generate", "join", "abort")
        replica.options = lambda **_: replica
        self.link.feeds._handle = lambda _: replica

    @property
    def demands(self):
        return [item for mail in self.mail for item in mail if isinstance(item, Demand)]

    def _actor(self, *methods):
        calls = {name: SimpleNamespace(remote=getattr(self, f"_{name}")) for name in methods}
        return SimpleNamespace(**calls)

    async def _post(self, mail):
        self.mail.append(mail)
        return {item.request_id: TICKET for item in mail if self.has_room}

    async def _wait(self, _):
        return ApiError(429, "full", retry_after_s=3)

    async def _report(self, *_):
        return []

    def _generate(self, _, orders):
        return Response(self._deliveries(orders))

    async def _deliveries(self, orders):
        if not self.is_reachable:
            raise RayError
        await asyncio.sleep(0.01)
        self.opened.append(Feed())
        for name in orders:
            self.opened[-1].add(name, self._pieces())
        async for delivery in self.opened[-1].deliveries():
            yield delivery

    async def _join(self, _, orders):
        self.joins += 1
        for name in orders:
            self.opened[-1].add(name, self._pieces())
        return True

    async def _abort(self, _, name):
        self.opened[-1].abort(name)
        self.aborted.append(name)


class Response:
    def __init__(self, items):
        self._items = items

    def __aiter__(self):
        return self._items

    def cancel(self):
        pass


async def post(service, route="/v1/completions", root_path="", **keys):
    routes = Routes(service.link, Access.of(Endpoint(**keys)))
    transport = httpx.ASGITransport(routes, root_path=root_path)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        return await client.post(route, json={"prompt": "a"})


def answering(*pieces):
    async def generate():
        for piece in pieces:
            await asyncio.sleep(0.01)
            yield piece

    return Service(generate)


@pytest.mark.parametrize("route", ["/llm/admin/plan", "/llm/v1/models", "/llm/v1/completions"])
async def test_keys_guard_the_routes_under_a_prefix_too(route):
    assert (await post(answering(), route, "/llm", api_key="a", admin_key="b")).status_code == 401


async def test_a_burst_shares_one_call_to_the_supervisor_and_one_to_the_replica():
    service = answering(TOKEN, TOKEN, END)
    responses = await asyncio.gather(*(post(service) for _ in range(20)))
    assert {response.content for response in responses} == {TOKEN.data * 2 + END.data}
    assert (len(service.mail[0]), len(service.opened), service.joins) == (20, 1, 0)
    released = [item.request_id for mail in service.mail[1:] for item in mail]
    assert sorted(released) == sorted(demand.request_id for demand in service.demands)


async def test_later_requests_join_the_open_feed_in_one_call():
    service = answering(*[TOKEN] * 20, END)
    first = asyncio.create_task(post(service))
    while not service.opened:
        await asyncio.sleep(0)
    responses = await asyncio.gather(first, *(post(service) for _ in range(20)))
    assert {response.content for response in responses} == {TOKEN.data * 20 + END.data}
    assert (len(service.opened), service.joins) == (1, 1)


async def test_an_abort_does_not_overtake_the_opening_of_its_feed():
    service, order = answering(TOKEN, END), Order("id", "route", b"", 0, ())
    with service.link.feeds.attempt(TICKET, order) as staying:
        with service.link.feeds.attempt(TICKET, order):
            await asyncio.sleep(0)
        assert (await staying.get())[0] == TOKEN
    assert len(service.aborted) == 1


async def test_a_request_that_must_wait_gets_the_answer_of_its_own_call():
    service = answering(END)
    service.has_room = False
    response = await post(service)
    assert (response.status_code, response.headers["retry-after"]) == (429, "3")
    assert [type(item) for mail in service.mail for item in mail] == [Demand, Receipt]


async def test_an_error_is_json_before_a_stream_and_its_last_event_within_one():
    error = ApiError(400, "no")
    before = await post(answering(error.piece()))
    assert (before.status_code, before.json()) == (400, error.body)
    within = await post(answering(TOKEN, error.piece()))
    assert within.content == TOKEN.data + event(error.body) + END_OF_STREAM


@pytest.mark.parametrize(("reachable", "attempts"), [(True, 3), (False, 24)])
async def test_retries_are_bounded(reachable, attempts):
    service = answering()
    service.is_reachable = reachable
    response = await post(service)
    assert (response.status_code, len(service.demands)) == (502, attempts)


async def test_a_reader_that_falls_behind_cannot_grow_memory():
    inbox, large = Inbox(), Piece(b"x" * 2**16, streamed=True)
    for _ in range(1000):
        inbox.put(large, 0)
    held = []
    while item := await inbox.get():
        held.append(item[0])
    assert sum(len(piece.data) for piece in held) < MAX_UNREAD_BYTES + 2 * len(large.data)
    assert json.loads(held[-1].data)["error"]["code"] == "slow_reader"


def test_routing_reads_only_so_much_of_a_body():
    demand = read_demand("id", {"messages": [["a"] * 1000] * 1000})
    assert 1000 < demand.prompt_bytes < 100_000
