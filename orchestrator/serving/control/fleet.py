"""One model's replicas as they are now, kept in step with routing and metrics."""

from collections import deque
from collections.abc import Callable

from orchestrator.serving.control.lane import Lane
from orchestrator.serving.control.metrics import Labels, Metrics
from orchestrator.serving.control.records import Failure, ReplicaRecord
from orchestrator.serving.control.router import Router
from orchestrator.serving.control.slot import SILENCE_S, Slot
from orchestrator.serving.control.traffic import Traffic
from orchestrator.serving.options import ModelOptions
from orchestrator.spec.plan import Plan

_KEPT_FAILURES = 20


class Fleet:
    """`on_stranded` gets the requests that were running on a replica when it failed."""

    def __init__(
        self, options: ModelOptions, metrics: Metrics, on_stranded: Callable[[list[str]], None]
    ) -> None:
        self.options = options
        self.slots: dict[str, Slot] = {}
        self.router = Router(options.name, options.admission)
        self.traffic = Traffic()
        self.failures: deque[Failure] = deque(maxlen=_KEPT_FAILURES)
        self.adapters: set[str] = set()
        self.start_took_s = 0.0
        self._metrics = metrics
        self._on_stranded = on_stranded
        metrics.declare(self.labels())

    @property
    def plan(self) -> Plan:
        return self.options.replica.plan

    @property
    def ready(self) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.state == "ready"]

    def labels(self, slot: Slot | None = None) -> Labels:
        return Labels(self.options.name, (slot.spec.plan if slot else self.plan).best.layout.label)

    def hear(self, record: ReplicaRecord, now_s: float) -> None:
        slot = self.slots[record.slot]
        has_failed = any(one.replica == record.id and one.reported for one in self.failures)
        if has_failed or record.id == slot.relieved:
            return
        if slot.record and slot.record.id != record.id:
            if not slot.is_beating(now_s):
                self.fail(slot.vanished(), now_s)
            elif record.state == "ready":
                self.doubt(slot.record.id)
                slot.relieved = slot.record.id
                slot.record = None
            else:
                return
        before = slot.record
        slot.hear(record, now_s)
        if record.state != "ready":
            return
        if lane := self.router.lanes.get(record.id):
            self._metrics.count_engine_work(self.labels(slot), lane.record.stats, record.stats)
            lane.record, lane.is_open = record, not slot.draining
            return
        if before:
            self.start_took_s = now_s - slot.began_at_s
        self.adapters.update(set(record.info.models) - {self.options.name})
        self._metrics.declare(self.labels(slot))
        lane = self.router.lanes[record.id] = Lane(slot.spec.plan, record)
        lane.is_open = not slot.draining
        self.router.tick(set(self.slots), now_s)

    def fail(self, failure: Failure, now_s: float) -> None:
        slot = self.slots[failure.slot]
        if slot.record and slot.record.id != failure.replica:
            return
        slot.fail(failure, now_s)
        self.failures.append(failure)
        self._metrics.count_failure(self.labels(slot))
        self._on_stranded(self.router.close_lane(failure.replica))

    def doubt(self, replica: str) -> None:
        """A gateway has lost this replica. It gets no more requests until it is heard from."""
        if lane := self.router.lanes.get(replica):
            lane.is_open = False

    def drain(self, slot: Slot) -> None:
        slot.draining = True
        if slot.record:
            self.doubt(slot.record.id)

    def in_flight(self, slot: Slot) -> int:
        lane = self.router.lanes.get(slot.record.id) if slot.record else None
        return lane.in_flight if lane else 0

    def remove(self, slot: Slot) -> None:
        del self.slots[slot.name]
        if slot.record:
            self._on_stranded(self.router.close_lane(slot.record.id))

    def tick(self, now_s: float) -> None:
        for slot in self.slots.values():
            if slot.record and now_s - slot.since_s > SILENCE_S:
                self.fail(slot.vanished(), now_s)
        current = {slot.record.id for slot in self.slots.values() if slot.record}
        for replica, lane in list(self.router.lanes.items()):
            if replica not in current and not lane.in_flight:
                self.router.close_lane(replica)
        self.router.tick(set(self.slots), now_s)
