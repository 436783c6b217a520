"""A gateway's ties to the rest of the service: the supervisor, and a handle to each slot."""

import asyncio
import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from ray import serve
from ray.exceptions import RayError

from orchestrator.serving.control.applications import REPLICA_DEPLOYMENT
from orchestrator.serving.control.records import Observations
from orchestrator.serving.wire import ApiError

_REPORT_S = 0.25
_KEPT_HANDLES = 2048


class Link:
    """`open_requests` maps each request to what it must do if its replica is found dead."""

    def __init__(self, supervisor: Any) -> None:
        self.supervisor = supervisor
        self.open_requests: dict[str, Callable[[], None]] = {}
        self._observed: dict[tuple[str | None, str | None], Observations] = defaultdict(
            Observations
        )
        self._handles: OrderedDict[str, Any] = OrderedDict()
        self._reporter = asyncio.create_task(self._keep_reporting())

    def observations(self, model: str | None, layout: str | None) -> Observations:
        return self._observed[model, layout]

    def generator(self, slot: str) -> Any:
        if slot not in self._handles:
            handle = serve.get_deployment_handle(REPLICA_DEPLOYMENT, slot, _check_exists=False)
            self._handles[slot] = handle.options(method_name="generate", stream=True)
        self._handles.move_to_end(slot)
        if len(self._handles) > _KEPT_HANDLES:
            self._handles.popitem(last=False)
        return self._handles[slot]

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

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_S)
            if self.open_requests or self._observed:
                with contextlib.suppress(ApiError):
                    await self.report()
