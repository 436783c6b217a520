"""The gateway as Ray Serve's ingress."""

import asyncio
from typing import Any

from ray import serve

from orchestrator.serving.cluster import internals
from orchestrator.serving.cluster.internals import ON_HEAD_NODE
from orchestrator.serving.control.applications import QUIET_LOGS, UNBOUNDED
from orchestrator.serving.control.records import Owner
from orchestrator.serving.control.supervisor import find_or_start_supervisor
from orchestrator.serving.gateway.access import Access
from orchestrator.serving.gateway.link import Link
from orchestrator.serving.gateway.routes import Routes
from orchestrator.serving.options import ModelOptions


class Gateway:
    """With `models`, as from a Serve config, it also sets the service up and waits for it.

    Serve and KubeRay then count the application as running only once every model can generate.
    """

    async def __init__(self, access: Access, models: list[ModelOptions] | None) -> None:  # type: ignore[misc]
        internals.keep_replica_on_its_node_address()
        supervisor = await asyncio.to_thread(find_or_start_supervisor)
        self._routes = Routes(Link(supervisor), access)
        if models is not None:
            await supervisor.follow.remote(
                Owner("application", serve.get_replica_context().app_name)
            )
            await supervisor.configure.remote(models)
            if cause := await supervisor.started.remote():
                raise RuntimeError(cause)

    def __serve_build_asgi_app__(self) -> Routes:
        return self._routes


def front_application(access: Access, gateways: int, models: list[ModelOptions] | None) -> Any:
    deployment = serve.deployment(serve.ingress()(Gateway)).options(
        name="Gateway",
        num_replicas=gateways,
        # A gateway holds what a stream resumes from, so it must not die with a worker node.
        ray_actor_options={"num_cpus": 0, "resources": ON_HEAD_NODE},
        max_ongoing_requests=UNBOUNDED,
        max_constructor_retry_count=1 if models else 3,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.05,
        graceful_shutdown_timeout_s=max((m.drain_timeout_s for m in models or ()), default=5),
        logging_config=QUIET_LOGS,
    )
    return deployment.bind(access, models)
