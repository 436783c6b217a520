"""The gateway as a Ray Serve deployment."""

import asyncio
from typing import Any

from ray import serve

from orchestrator.serving.cluster import internals
from orchestrator.serving.control.applications import QUIET_LOGS, UNBOUNDED
from orchestrator.serving.control.records import Owner
from orchestrator.serving.control.supervisor import find_or_start_supervisor
from orchestrator.serving.gateway.access import Access
from orchestrator.serving.gateway.link import Link
from orchestrator.serving.gateway.listener import listen
from orchestrator.serving.gateway.routes import Routes
from orchestrator.serving.options import Endpoint, ModelOptions


class Gateway:
    """Listens on the endpoint's address itself. `orchestrator serve` runs these."""

    async def __init__(self, access: Access, host: str, port: int, shared: bool) -> None:  # type: ignore[misc]
        self._server = listen(Routes(await _link(), access), host, port, shared)

    async def check_health(self) -> None:
        if self._server.done():
            raise RuntimeError("The HTTP server has stopped.") from self._server.exception()


class ProxiedGateway:
    """Answers through Serve's proxy, for a Serve config. It also sets the service up and waits.

    Serve and KubeRay then count the application as running only once every model can generate.
    """

    async def __init__(self, access: Access, models: list[ModelOptions]) -> None:  # type: ignore[misc]
        link = await _link()
        self._routes = Routes(link, access)
        application = Owner("application", serve.get_replica_context().app_name)
        await link.supervisor.follow.remote(application)
        await link.supervisor.configure.remote(models)
        if cause := await link.supervisor.started.remote():
            raise RuntimeError(cause)

    def __serve_build_asgi_app__(self) -> Routes:
        return self._routes


def listening_application(endpoint: Endpoint) -> Any:
    deployment = _deployment(Gateway, endpoint.gateways).options(max_constructor_retry_count=3)
    return deployment.bind(Access.of(endpoint), endpoint.host, endpoint.port, endpoint.gateways > 1)


def proxied_application(access: Access, gateways: int, models: list[ModelOptions]) -> Any:
    deployment = _deployment(serve.ingress()(ProxiedGateway), gateways).options(
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=max(model.drain_timeout_s for model in models),
    )
    return deployment.bind(access, models)


def _deployment(gateway: Any, count: int) -> Any:
    return serve.deployment(gateway).options(
        name="Gateway",
        num_replicas=count,
        # A gateway holds what a stream resumes from, so it must not die with a worker node.
        ray_actor_options={"num_cpus": 0, "resources": internals.ON_HEAD_NODE},
        max_ongoing_requests=UNBOUNDED,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.05,
        logging_config=QUIET_LOGS,
    )


async def _link() -> Link:
    internals.keep_replica_on_its_node_address()
    return Link(await asyncio.to_thread(find_or_start_supervisor))
