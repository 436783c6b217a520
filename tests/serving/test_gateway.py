"""The gateway's routes and feeds, with the supervisor and Serve's transport left out."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import pytest
from ray.exceptions import RayError

from orchestrator.serving.control.records import Observations, Ticket
from orchestrator.serving.gateway.access import Access
from orchestrator.serving.gateway.demand import read_demand
from orchestrator.serving.gateway.feeds import MAX_UNREAD_BYTES, Feeds, Inbox
from orchestrator.serving.gateway.routes import Routes
from orchestrator.serving.options import Endpoint
from orchestrator.serving.protocol import Piece, Usage
from orchestrator.serving.replica.feed import Feed
from orchestrator.serving.wire import END_OF_STREAM, ApiError, event

pytestmark = pytest.mark.anyio

TOKEN = Piece(event({"token": 1}), streamed=True)
END = Piece(END_OF_STREAM, streamed=True, usage=Usage(1, 0, 1, 0))


class Link:
    """One replica, which answers each request with `pieces()`."""

    def __init__(self, pieces):
        self.open_requests, self.attempts, self.opened, self.joins = {}, 0, [], 0
        self.supervisor = SimpleNamespace(release=SimpleNamespace(remote=lambda _: None))
        self.is_reachable, self._pieces = True, pieces
        self.feeds = Feeds()
        calls = {"generate": self._generate, "join": self._join}
        handle = SimpleNamespace(**{name: SimpleNamespace(remote=f) for name, f in calls.items()})
        handle.options = lambda **_: handle
        self.feeds._handle = lambda _: handle

    def observations(self, *_):
        return Observations()

    async def ask(self, method, *_):
        self.attempts += 1
        return Ticket("model", "slot", "replica", "tp=1", 100, False)

    def _generate(self, name, order):
        return Response(self._deliveries(name))

    async def _deliveries(self, name):
        if not self.is_reachable:
            raise RayError
        self.opened.append(Feed())
        self.opened[-1].add(name, self._pieces())
        async for delivery in self.opened[-1].deliveries():
            yield delivery

    async def _join(self, _, orders):
        self.joins += 1
        for name in orders:
            self.opened[-1].add(name, self._pieces())
        return True


class Response:
    def __init__(self, items):
        self._items = items

    def __aiter__(self):
        return self._items

    def cancel(self):
        pass


async def post(link, route="/v1/completions", root_path="", **keys):
    transport = httpx.ASGITransport(Routes(link, Access.of(Endpoint(**keys))), root_path=root_path)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        return await client.post(route, json={"prompt": "a"})


def answering(*pieces):
    async def generate():
        for piece in pieces:
            await asyncio.sleep(0.01)
            yield piece

    return Link(generate)


@pytest.mark.parametrize("route", ["/llm/admin/plan", "/llm/v1/models", "/llm/v1/completions"])
async def test_keys_guard_the_routes_under_a_prefix_too(route):
    assert (await post(answering(), route, "/llm", api_key="a", admin_key="b")).status_code == 401


async def test_concurrent_requests_share_one_feed():
    link = answering(TOKEN, TOKEN, END)
    responses = await asyncio.gather(*(post(link) for _ in range(20)))
    assert {response.content for response in responses} == {TOKEN.data * 2 + END.data}
    assert (len(link.opened), link.joins) == (1, 1)


async def test_an_error_is_json_before_a_stream_and_its_last_event_within_one():
    error = ApiError(400, "no")
    before = await post(answering(error.piece()))
    assert (before.status_code, before.json()) == (400, error.body)
    within = await post(answering(TOKEN, error.piece()))
    assert within.content == TOKEN.data + event(error.body) + END_OF_STREAM


@pytest.mark.parametrize(("reachable", "attempts"), [(True, 3), (False, 24)])
async def test_retries_are_bounded(reachable, attempts):
    link = answering()
    link.is_reachable = reachable
    response = await post(link)
    assert (response.status_code, link.attempts) == (502, attempts)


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
