"""What a replica must prove before it takes traffic, and how often its slot tries."""

import asyncio
import itertools
import json
from types import SimpleNamespace

import pytest

from orchestrator.serving.cluster.placement import Site
from orchestrator.serving.control.fleet import Fleet
from orchestrator.serving.control.metrics import Metrics
from orchestrator.serving.control.records import Demand, Failure, Receipt, ReplicaRecord
from orchestrator.serving.control.slot import SILENCE_S, Slot
from orchestrator.serving.options import HealthOptions, KnownAnswer, ModelOptions, ReplicaSpec
from orchestrator.serving.protocol import Piece, Pulse, Usage
from orchestrator.serving.replica import health
from orchestrator.serving.replica.deployment import kv_capacity_warnings
from orchestrator.serving.replica.health import Health
from orchestrator.spec.errors import StartError
from orchestrator.spec.generation import EngineStats
from tests.serving.plans import plan


class ScriptedEngine:
    def __init__(self, text, status=200):
        self.text, self.status, self.prompts = text, status, []

    async def generate(self, call):
        self.prompts.append(call.body["prompt"])
        data = json.dumps({"choices": [{"text": self.text}]}).encode()
        yield Piece(data, status=self.status, usage=Usage(1, 0, 1, 0))


def prove(engine):
    spec = ReplicaSpec(plan(), "model", HealthOptions(known_answer=KnownAnswer("2+2=", "4")))
    asyncio.run(Health(engine, spec).prove_ready(lambda _: None))


def test_the_warm_up_is_longer_than_a_prefill_chunk():
    """Field report 10."""
    engine = ScriptedEngine("4")
    prove(engine)
    assert len(engine.prompts[0]) > plan().best.settings.max_num_batched_tokens


def test_an_engine_that_answers_nonsense_is_not_ready():
    """Field report 6."""
    with pytest.raises(StartError, match=r"known-answer check failed.*'!!!'"):
        prove(ScriptedEngine("!!!"))


def test_an_engine_that_is_up_but_cannot_generate_is_not_ready():
    """Field report 15."""
    with pytest.raises(StartError, match="cannot generate"):
        prove(ScriptedEngine("4", status=500))


class UncountedEngine(ScriptedEngine):
    """Its counters never move. It dies after its tenth request."""

    async def pulse(self):
        return Pulse(EngineStats(), work_done=0)

    async def lost(self):
        while len(self.prompts) < 10:
            await asyncio.sleep(0)
        return "It died."


@pytest.mark.parametrize(("status", "ending"), [(200, "It died."), (500, "The engine stalled")])
def test_an_idle_engine_has_stalled_only_if_it_cannot_make_a_token(monkeypatch, status, ending):
    monkeypatch.setattr(health, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr(health, "PULSE_S", 0)
    watched = Health(UncountedEngine("4", status), ReplicaSpec(plan(), "model"))
    assert asyncio.run(watched.watch(lambda _: None)).startswith(ending)


def test_kv_capacity_more_than_a_tenth_off_the_plan_is_a_warning():
    assert kv_capacity_warnings(1000, 905) == kv_capacity_warnings(1000, 1095) == ()
    assert "-15% against the planned 1,000" in kv_capacity_warnings(1000, 850)[0]


@pytest.fixture
def stranded():
    return []


@pytest.fixture
def fleet(stranded):
    spec = ReplicaSpec(plan(), "model")
    fleet = Fleet(ModelOptions(spec), Metrics(), stranded.extend)
    fleet.slots["slot"] = Slot("slot", spec, Site({"GPU": 1}, ({},)), 0)
    return fleet


def replica_for(fleet, request):
    tickets = []
    fleet.router.request(Demand(request, None), tickets.append, 0)
    return tickets[0].replica


def test_failed_starts_back_off_and_then_stop(fleet):
    waits = []
    for attempt in "abc":
        waits.append(fleet.slots["slot"].backoff_s)
        fleet.fail(Failure(attempt, "slot", "out of memory", while_starting=True), 0)
    assert waits == sorted(set(waits))
    assert fleet.slots["slot"].backoff_s is None
    assert "3 times. out of memory" in fleet.slots["slot"].gave_up


def test_a_silent_replica_gives_up_its_requests(fleet, stranded):
    fleet.hear(ReplicaRecord("a", "slot", "ready"), 0)
    replica_for(fleet, "open")
    fleet.tick(SILENCE_S - 1)
    assert stranded == []
    fleet.tick(SILENCE_S + 1)
    assert (stranded, fleet.ready) == (["open"], [])


def test_a_replica_on_a_draining_node_serves_until_its_successor_is_ready(fleet, stranded):
    old = ReplicaRecord("old", "slot", "ready")
    fleet.hear(old, 0)
    fleet.hear(ReplicaRecord("new", "slot"), 0.5)
    assert replica_for(fleet, "first") == "old"
    fleet.hear(ReplicaRecord("new", "slot", "ready"), 1)
    fleet.hear(old, 1.1)
    assert replica_for(fleet, "second") == "new"
    fleet.router.release(Receipt("first"), 2)
    fleet.tick(2)
    assert (stranded, list(fleet.failures), list(fleet.router.lanes)) == ([], [], ["new"])
