"""A gateway's ties to the rest of the service: the supervisor, and the replicas' feeds."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError

from orchestrator.serving.control.records import Answers, Demand, Observations, Receipt, Ticket
from orchestrator.serving.gateway.feeds import Feeds
from orchestrator.serving.wire import ApiError

_REPORT_S = 0.25


class Link:
    """`open_requests` maps each request to what it must do if its replica is found dead."""

    def __init__(self, supervisor: Any) -> None:
        self.supervisor = supervisor
        self.open_requests: dict[str, Callable[[], None]] = {}
        self._observed: dict[tuple[str | None, str | None], Observations] = defaultdict(
            Observations
        )
        self.feeds = Feeds()
        self._mail: list[Demand | Receipt] = []
        self._next_post: asyncio.Task[Answers] | None = None
        self._reporter = asyncio.create_task(self._keep_reporting())

    def observations(self, model: str | None, layout: str | None) -> Observations:
        return self._observed[model, layout]

    async def acquire(self, demand: Demand) -> Ticket:
        """Waits for a place on a replica, or raises `ApiError`."""
        answers = await asyncio.shield(self._post(demand))
        answer: Ticket | ApiError = answers.get(demand.request_id) or await self.ask("wait", demand)
        if isinstance(answer, ApiError):
            raise answer
        return answer

    def release(self, receipt: Receipt) -> None:
        self._post(receipt)

    async def ask(self, method: str, *arguments: object) -> Any:
        """Raises the `ApiError` that the supervisor returns."""
        try:
            answer = await getattr(self.supervisor, method).remote(*arguments)
        except RayError as error:
            raise ApiError(503, "The service is stopping.", code="shutting_down") from error
        if isinstance(answer, ApiError):
            raise answer
        return answer

    async def report(self) -> None:
        observed, self._observed = dict(self._observed), defaultdict(Observations)
        for request_id in await self.ask("report", list(self.open_requests), observed):
            if interrupt := self.open_requests.get(request_id):
                interrupt()

    def _post(self, item: Demand | Receipt) -> asyncio.Task[Answers]:
        """A call costs a millisecond, so all that one turn of the event loop brings shares one."""
        self._mail.append(item)
        self._next_post = self._next_post or asyncio.create_task(self._send_mail())
        return self._next_post

    async def _send_mail(self) -> Answers:
        mail, self._mail, self._next_post = self._mail, [], None
        answers: Answers = {}
        with contextlib.suppress(ApiError):
            answers = await self.ask("post", mail)
        return answers

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_S)
            if self.open_requests or self._observed:
                with contextlib.suppress(ApiError):
                    await self.report()
