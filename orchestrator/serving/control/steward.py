"""Decides what one model's fleet should be, and makes one change at a time."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Literal

from orchestrator.discovery.ray_nodes import read_nodes
from orchestrator.serving.cluster import placement
from orchestrator.serving.cluster.waiting import placement_timeout_s
from orchestrator.serving.control.advice import Advisor
from orchestrator.serving.control.fleet import Fleet
from orchestrator.serving.control.rollout import Rollout, runs_alike
from orchestrator.serving.control.scaling import Pressure, Scaler
from orchestrator.serving.options import ModelOptions
from orchestrator.serving.wire import ApiError
from orchestrator.spec.errors import OrchestratorError
from orchestrator.spec.plan import Plan

_ROUND_S = 1.0
_STRANDED_S = 15.0

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Change:
    """The latest start or change of plan. `detail` says why one failed."""

    number: int
    layout: str
    state: Literal["running", "done", "failed"] = "running"
    detail: str = ""


class Steward:
    """`halted` is why a slot was given up. Nothing is added then until a plan is applied."""

    def __init__(self, fleet: Fleet, rollout: Rollout, save: Callable[[], None]) -> None:
        self.fleet, self.rollout = fleet, rollout
        self.advisor = Advisor()
        self.wanted = fleet.options.first_size
        self.change = Change(0, str(fleet.plan.best.layout))
        self.halted: str | None = None
        self._save = save
        self._scaler: Scaler | None = None
        self._steady_since_s = 0.0
        self._work: asyncio.Task[None] | None = None
        self._rounds: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._begin(self._start())
        self._rounds = asyncio.create_task(self._look_after())

    async def stop(self, drain_timeout_s: float) -> None:
        for task in (self._rounds, self._work):
            if task:
                task.cancel()
        self.wanted = 0
        slots = list(self.fleet.slots.values())
        await asyncio.gather(*(self.rollout.retire(slot, drain_timeout_s) for slot in slots))

    async def apply(self, options: ModelOptions, allow_downtime: bool) -> Change:
        """Refuses, with nothing changed, or begins the change and returns."""
        self._refuse_if_busy()
        plan, count = options.replica.plan, options.first_size
        slots = list(self.fleet.slots.values())
        nodes = await self.rollout.nodes_without(slots)
        if len(placement.fit(plan, nodes, count)) < count and not self._may_wait(options):
            raise ApiError(409, placement.shortfall(plan, nodes, count), code="not_enough_devices")
        if not allow_downtime and await self._needs_long_downtime(options):
            raise ApiError(
                409,
                f"No device is free for the new layout, so serving must stop first. A start took "
                f"{self.fleet.start_took_s:.0f} s, but requests are held for only "
                f"{self.fleet.options.admission.hold_s:g} s. To go ahead, pass --allow-downtime "
                "(?allow_downtime=true).",
                code="downtime_required",
            )
        self._refuse_if_busy()
        self.change = Change(self.change.number + 1, str(plan.best.layout))
        self._begin(self._move_to(options))
        return self.change

    def with_plan(self, plan: Plan) -> ModelOptions:
        options = self.fleet.options
        return replace(options, replica=replace(options.replica, plan=plan))

    async def idle(self) -> None:
        while self._work and not self._work.done():
            await asyncio.wait([self._work])

    def _refuse_if_busy(self) -> None:
        if self._work and not self._work.done():
            message = "Replicas are starting or draining. Try again when `status` shows them ready."
            raise ApiError(409, message, code="change_in_progress", retry_after_s=5)

    def _may_wait(self, options: ModelOptions) -> bool:
        return placement_timeout_s(options.placement_timeout_s) > 0

    async def _needs_long_downtime(self, options: ModelOptions) -> bool:
        fleet = self.fleet
        if not fleet.ready or runs_alike(options.replica, fleet.options.replica):
            return False
        others = [slot for slot in fleet.slots.values() if slot is not fleet.ready[-1]]
        fits_beside = placement.fit(
            options.replica.plan, await self.rollout.nodes_without(others), 1
        )
        return not fits_beside and fleet.start_took_s > fleet.options.admission.hold_s

    def _begin(self, work: Coroutine[None, None, None]) -> None:
        self._work = asyncio.create_task(work)
        self._work.add_done_callback(self._settle)

    def _settle(self, work: asyncio.Task[None]) -> None:
        if not work.cancelled() and (error := work.exception()):
            logger.error("A change to %s failed", self.fleet.options.name, exc_info=error)
            self.change = replace(self.change, state="failed", detail=repr(error))
        self._steady_since_s = time.monotonic()
        if self._scaler:
            self._scaler.reset()

    async def _start(self) -> None:
        cause = await self._try(self.fleet.options, self.wanted)
        self.halted = cause
        self.change = replace(self.change, state="failed" if cause else "done", detail=cause or "")

    async def _move_to(self, options: ModelOptions) -> None:
        self.halted = None
        if cause := await self._try(options, options.first_size):
            self.halted = await self._try(self.fleet.options, self.wanted)
            self.change = replace(self.change, state="failed", detail=cause)
            return
        self.fleet.options, self.fleet.router.options = options, options.admission
        self.fleet.traffic.forget_latency()
        self._scaler = None
        self.advisor.reset(time.monotonic())
        self.wanted = options.first_size
        self._save()
        self.change = replace(self.change, state="done")

    async def _resize(self, count: int) -> None:
        self.wanted = count
        if cause := await self._try(self.fleet.options, count):
            logger.warning(
                "Cannot run %d replicas of %s: %s", count, self.fleet.options.name, cause
            )
            self.halted, self.wanted = cause, len(self.fleet.slots)
        self._save()

    async def _try(self, options: ModelOptions, count: int) -> str | None:
        """Returns why it failed, with all that never served released."""
        try:
            await self.rollout.converge(options.replica, count)
        except OrchestratorError as error:
            unproven = [slot for slot in self.fleet.slots.values() if not slot.has_served]
            await asyncio.gather(*map(self.rollout.retire, unproven))
            return str(error)
        return None

    async def _look_after(self) -> None:
        while True:
            await asyncio.sleep(_ROUND_S)
            await self.idle()
            try:
                work = await self._next_work(time.monotonic())
            except Exception:
                logger.exception("Looking after %s failed", self.fleet.options.name)
                continue
            if work and self._work and self._work.done():
                self._begin(work())

    async def _next_work(self, now_s: float) -> Callable[[], Coroutine[None, None, None]] | None:
        fleet = self.fleet
        for slot in list(fleet.slots.values()):
            if slot.gave_up:
                self.halted = slot.gave_up
                return lambda: self.rollout.retire(slot)
            if slot.state == "placing" and now_s - slot.since_s > _STRANDED_S:
                # Its slice or link domain may be gone for good, while another is free.
                sites = placement.fit(fleet.plan, await asyncio.to_thread(read_nodes), 1)
                if sites and sites[0].selectors != slot.site.selectors:
                    fleet.drain(slot)
                    return lambda: self._resize(self.wanted)
        if (count := await self._size(now_s)) != self.wanted:
            return lambda: self._resize(count)
        advice = await self.advisor.consider(fleet.plan, fleet.traffic, now_s)
        if advice and fleet.options.auto_apply and self.advisor.is_settled(now_s):
            self.advisor.reset(now_s)
            with contextlib.suppress(ApiError):
                await self.apply(self.with_plan(advice.plan), allow_downtime=False)
        return None

    async def _size(self, now_s: float) -> int:
        fleet, scaling = self.fleet, self.fleet.options.scaling
        lanes = [lane for lane in fleet.router.lanes.values() if lane.is_open]
        if not scaling or not lanes or len(lanes) < len(fleet.slots):
            return self.wanted
        self._scaler = self._scaler or Scaler(scaling)
        since_s = max(self._steady_since_s, now_s - scaling.up_delay_s)
        targets = fleet.plan.workload
        misses_target = any(
            target_ms and (recent.mean_ms(since_s) or 0) > target_ms
            for recent, target_ms in (
                (fleet.traffic.ttft, targets.ttft_ms),
                (fleet.traffic.tpot, targets.tpot_ms),
            )
        )
        kv_usage = sum(lane.record.stats.kv_usage for lane in lanes)
        pressure = Pressure(len(lanes), fleet.router.load, lanes[0].places, kv_usage, misses_target)
        count = self._scaler.decide(pressure, now_s)
        if count <= len(lanes):
            return count if count < len(lanes) else self.wanted
        if self.halted:
            return self.wanted
        if self._may_wait(fleet.options):
            return count
        nodes = await asyncio.to_thread(read_nodes)
        return len(lanes) + len(placement.fit(fleet.plan, nodes, count - len(lanes)))
