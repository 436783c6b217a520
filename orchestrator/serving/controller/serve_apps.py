"""The Serve applications of slots. Serve's calls block, so they run on threads."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import ray
from ray import serve

from orchestrator import ray_compat
from orchestrator.serving.cluster.actors import UNBOUNDED
from orchestrator.serving.controller.slot import MAX_STARTS, ReplicaSlot
from orchestrator.serving.protocol.control import ControllerApi
from orchestrator.serving.replica.deployment import REPLICA_DEPLOYMENT, Replica

T = TypeVar("T")

GATEWAY_APPLICATION = "orchestrator-endpoint"
SLOT_PREFIX = "orchestrator-slot-"
QUIET_LOGS = {"enable_access_log": False}

_STOP_S = 5.0
_POLL_S = 0.1

_serve_thread = ThreadPoolExecutor(1, "serve")
_deleting_threads = ThreadPoolExecutor(256, "serve-delete")


async def deploy(
    slots: list[ReplicaSlot], controller: ControllerApi, drain_timeout_s: float
) -> None:
    """Asks Serve for each slot's replica, and returns before they start."""
    targets = [
        serve.RunTarget(
            _deployment(slot, drain_timeout_s).bind(slot.replica, controller),
            slot.name,
            route_prefix=None,
        )
        for slot in slots
    ]
    await _call(lambda: serve.run_many(targets, wait_for_applications_running=False))


async def delete(name: str) -> None:
    """Deletes an application, and returns once its replica has stopped."""
    await names()  # A deploy that was cancelled may still be on its way, and must land first.
    # `serve.delete` looks only once a second, and gives up after a minute.
    deleting = _deleting_threads.submit(serve.delete, name)
    while name in await names():
        if deleting.done():
            with contextlib.suppress(TimeoutError):
                deleting.result()
        await asyncio.sleep(_POLL_S)


async def delete_all() -> None:
    own = [name for name in await names() if name.startswith((SLOT_PREFIX, GATEWAY_APPLICATION))]
    await asyncio.gather(*map(delete, own))


async def kill_replica(slot: str, replica: str) -> None:
    """Ends a replica's actor, if it is still there. Serve then frees its devices.

    Left to itself, Serve waits for three health checks to time out, and then for a whole drain.
    """
    find = ray_compat.serve_replica
    if actor := await asyncio.to_thread(find, slot, REPLICA_DEPLOYMENT, replica):
        await asyncio.to_thread(ray.kill, actor)


async def names() -> set[str]:
    return set((await _call(serve.status)).applications)


def _deployment(slot: ReplicaSlot, drain_timeout_s: float) -> Any:
    placement = slot.placement
    return serve.deployment(Replica).options(
        name=REPLICA_DEPLOYMENT,
        ray_actor_options={"num_cpus": 0},
        placement_group_bundles=placement.bundles,
        placement_group_strategy=placement.strategy,
        placement_group_bundle_label_selector=placement.bundle_selectors,
        max_ongoing_requests=UNBOUNDED,
        max_constructor_retry_count=MAX_STARTS,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.05,
        graceful_shutdown_timeout_s=max(drain_timeout_s, _STOP_S),
        logging_config=QUIET_LOGS,
    )


async def _call(function: Callable[[], T]) -> T:
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    return await asyncio.get_running_loop().run_in_executor(_serve_thread, function)
