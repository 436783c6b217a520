"""The place of one replica: a Serve application on reserved devices.

Serve replaces a replica that fails, so a slot sees many come and go. One application a slot lets
the supervisor say which replica drains, and on which TPU slice or link domain each one runs.
"""

from dataclasses import dataclass
from typing import Literal

from orchestrator.serving.cluster.placement import Site
from orchestrator.serving.control.records import Failure, ReplicaRecord
from orchestrator.serving.options import ReplicaSpec

STARTS = 3
SILENCE_S = 10.0
_MISSED_BEATS_S = 2.0
_BACKOFF_S = (0.0, 2.0, 8.0)

State = Literal["placing", "starting", "ready", "draining"]


@dataclass(eq=False)
class Slot:
    """`since_s` is the last heartbeat, or else when the slot came to be without a replica.

    To empty a node, Serve starts a second replica beside the first, which is then `relieved`.
    """

    name: str
    spec: ReplicaSpec
    site: Site
    since_s: float
    record: ReplicaRecord | None = None
    draining: bool = False
    displaced: bool = False
    failed_starts: int = 0
    gave_up: str | None = None
    began_at_s: float = 0.0
    has_served: bool = False
    relieved: str | None = None

    @property
    def state(self) -> State:
        if self.draining:
            return "draining"
        return self.record.state if self.record else "placing"

    @property
    def is_leaving(self) -> bool:
        """One that is `displaced` from its site serves on until another is ready."""
        return self.draining or self.displaced

    @property
    def backoff_s(self) -> float | None:
        """How long its next replica waits before it starts; None if it must not."""
        return None if self.gave_up or self.draining else _BACKOFF_S[self.failed_starts]

    def is_beating(self, now_s: float) -> bool:
        return now_s - self.since_s < _MISSED_BEATS_S

    def hear(self, record: ReplicaRecord, now_s: float) -> None:
        if self.record is None:
            self.began_at_s = now_s
        self.record, self.since_s = record, now_s
        if record.state == "ready":
            self.failed_starts, self.has_served = 0, True

    def fail(self, failure: Failure, now_s: float) -> None:
        self.record, self.since_s = None, now_s
        self.failed_starts += failure.while_starting
        if failure.permanent:
            self.gave_up = failure.cause
        elif self.failed_starts >= STARTS:
            self.gave_up = f"A replica failed to start {STARTS} times. {failure.cause}"

    def vanished(self) -> Failure:
        """A replica whose actor or node died cannot report that itself."""
        assert self.record
        cause = "Its actor or its node is gone."
        return Failure(
            self.record.id, self.name, cause, self.record.state == "starting", reported=False
        )
