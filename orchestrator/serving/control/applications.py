"""The Serve applications of slots. Serve's calls block, so they run on one thread of their own."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ray import serve

from orchestrator.serving.control.slot import STARTS, Slot
from orchestrator.serving.replica.deployment import Replica

T = TypeVar("T")

FRONT_APPLICATION = "orchestrator-endpoint"
SLOT_PREFIX = "orchestrator-slot-"
REPLICA_DEPLOYMENT = "Replica"
QUIET_LOGS = {"enable_access_log": False}

# Admission has bounded the requests already, so Serve's own limit must never hold one back.
UNBOUNDED = 100_000
_STOP_S = 5.0

_thread = ThreadPoolExecutor(1, "serve")


async def deploy(slots: list[Slot], supervisor: Any, drain_timeout_s: float) -> None:
    targets = [
        serve.RunTarget(
            _deployment(slot, drain_timeout_s).bind(slot.spec, supervisor),
            slot.name,
            route_prefix=None,
        )
        for slot in slots
    ]
    await _call(lambda: serve.run_many(targets, wait_for_applications_running=False))


async def delete(name: str) -> None:
    """Returns once the application's replica has stopped."""
    await _call(lambda: serve.delete(name, _blocking=False))
    while name in await names():
        await asyncio.sleep(0.1)


async def delete_all() -> None:
    own = [name for name in await names() if name.startswith((SLOT_PREFIX, FRONT_APPLICATION))]
    await asyncio.gather(*map(delete, own))


async def names() -> set[str]:
    return set((await _call(serve.status)).applications)


def _deployment(slot: Slot, drain_timeout_s: float) -> Any:
    site = slot.site
    return serve.deployment(Replica).options(
        name=REPLICA_DEPLOYMENT,
        ray_actor_options={"num_cpus": 0},
        placement_group_bundles=site.bundles,
        placement_group_strategy=site.strategy,
        placement_group_bundle_label_selector=[dict(one) for one in site.selectors],
        max_ongoing_requests=UNBOUNDED,
        max_constructor_retry_count=STARTS,
        health_check_period_s=0.5,
        graceful_shutdown_wait_loop_s=0.05,
        graceful_shutdown_timeout_s=max(drain_timeout_s, _STOP_S),
        logging_config=QUIET_LOGS,
    )


async def _call(function: Callable[[], T]) -> T:
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    return await asyncio.get_running_loop().run_in_executor(_thread, function)
