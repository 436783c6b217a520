"""Routing and admission, on a clock that the tests move."""

import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.serving.control.lane import Lane
from orchestrator.serving.control.records import Demand, Loss, Receipt, ReplicaRecord, Ticket
from orchestrator.serving.control.router import Router
from orchestrator.serving.gateway.demand import read_demand
from orchestrator.serving.options import AdmissionOptions
from orchestrator.serving.protocol import Usage
from tests.serving.plans import plan


class Bench:
    def __init__(self, replicas="ab", places=4, **options):
        self.router = Router("model", AdmissionOptions(**options))
        self.answers = {}
        self.now_s = 0.0
        for name in replicas:
            self.add(name, places)

    def add(self, name, places=4, max_model_len=32768):
        planned = plan(max_num_seqs=places, max_model_len=max_model_len)
        self.router.lanes[name] = Lane(planned, ReplicaRecord(name, f"slot-{name}", "ready"))
        self.wait(0)

    def ask(self, name, prompt="", **body):
        return self.submit(read_demand(name, {"prompt": prompt, **body}))

    def submit(self, demand):
        def reply(answer):
            assert demand.request_id not in self.answers, "a request is answered once"
            self.answers[demand.request_id] = answer

        self.router.request(demand, reply, self.now_s)
        return self.outcome(demand.request_id)

    def outcome(self, name):
        """A replica's name, an error's status, or None while it waits."""
        answer = self.answers.get(name)
        return answer.replica if isinstance(answer, Ticket) else answer and answer.status

    def finish(self, name):
        self.router.release(Receipt(name), self.now_s)

    def wait(self, seconds):
        self.now_s += seconds
        self.router.tick({f"slot-{name}" for name in "abcdefgh"}, self.now_s)


def text(seed, size=4000):
    return random.Random(seed).randbytes(size // 2).hex()


def test_a_conversation_returns_to_its_replica():
    bench = Bench()
    homes = {user: bench.ask(f"first-{user}", text(user)) for user in range(6)}
    assert Counter(homes.values()) == {"a": 3, "b": 3}
    bench.wait(10)
    for user in homes:
        bench.finish(f"first-{user}")
    for user in (5, 3, 1, 0, 2, 4):
        assert bench.ask(f"second-{user}", text(user) + text(-user, 200)) == homes[user]


def test_a_shared_system_prompt_does_not_draw_everyone_to_one_replica():
    bench = Bench(places=64)
    homes = [bench.ask(str(user), text("system", 8000) + text(user, 400)) for user in range(40)]
    assert min(Counter(homes)[name] for name in "ab") >= 12


def test_a_conversation_moves_when_the_queue_costs_more_than_its_prefill():
    def second_turn(history_bytes, busy_for_s):
        bench = Bench(places=1)
        home = bench.ask("first", text(0, history_bytes))
        bench.finish("first")
        assert bench.ask("other", text(0, history_bytes)) == home
        bench.wait(busy_for_s)
        return home, bench.ask("second", text(0, history_bytes) + "more")

    home, moved = second_turn(history_bytes=400, busy_for_s=30)
    assert moved not in (home, None)
    assert second_turn(history_bytes=100_000, busy_for_s=0.01)[1] is None


def test_a_request_goes_only_where_it_fits():
    bench = Bench(replicas="")
    bench.add("a", max_model_len=1024)
    bench.add("b", places=2)
    assert [bench.ask(str(n), [1] * 1000, max_tokens=100) for n in range(3)] == ["b", "b", None]
    assert bench.ask("short", [1] * 10) == "a"
    assert bench.answers["short"].longer_context


def test_the_queue_is_bounded():
    bench = Bench("a", places=1, max_queue=2)
    assert [bench.ask(str(n)) for n in range(4)] == ["a", None, None, 429]
    assert bench.answers["3"].retry_after_s >= 1
    bench.finish("0")
    assert (bench.outcome("1"), bench.outcome("2")) == ("a", None)


def test_what_cannot_start_in_time_is_shed_at_once():
    bench = Bench("a", places=1, shed_ttft_ms=3000)
    bench.ask("sample")
    bench.wait(1)
    bench.router.release(Receipt("sample", Usage(1, 0, 1, 0)), bench.now_s)
    assert [bench.ask(str(n)) for n in range(5)] == ["a", None, None, 429, 429]
    bench.wait(3)
    assert (bench.outcome("1"), bench.outcome("2")) == (429, 429)


def test_short_prompts_pass_a_long_one_but_cannot_starve_it():
    bench = Bench("a", places=1)
    bench.ask("0")
    bench.ask("long", text(0, 100_000))
    for number in range(1, 1000):
        bench.wait(0.05)
        bench.ask(str(number), "hi")
        bench.finish(str(number - 1))
        if bench.outcome("long"):
            break
    assert 1 < number <= 101


def test_requests_are_held_for_a_replica_for_a_bounded_time():
    bench = Bench(replicas="", hold_s=10)
    bench.ask("early")
    bench.wait(6)
    bench.ask("late")
    bench.wait(6)
    bench.add("a")
    assert (bench.outcome("early"), bench.outcome("late")) == (503, "a")


def test_a_resumed_request_goes_first_and_is_never_shed():
    bench = Bench("a", places=1, max_queue=1)
    bench.ask("running")
    bench.ask("waiting")
    assert bench.submit(Demand("resumed", None, lost=(Loss("gone", "slot-b"),))) is None
    bench.finish("running")
    assert (bench.outcome("resumed"), bench.outcome("waiting")) == ("a", None)


def test_a_request_that_broke_two_replicas_is_kept_from_the_rest():
    bench = Bench("cd")
    poisonous = Demand("poison", None, lost=(Loss("old-a", "slot-a"), Loss("old-b", "slot-b")))
    assert bench.submit(poisonous) is None
    bench.add("a")
    assert bench.outcome("poison") == "a"


def test_a_replica_that_was_dead_already_is_not_held_against_a_request():
    lost = (Loss("old-a", "slot-a"), Loss("old-b", None))
    assert Bench("c").submit(Demand("innocent", None, lost=lost)) == "c"


def test_a_request_returns_to_a_replica_that_outlives_losing_it():
    bench = Bench("a")
    assert bench.submit(Demand("dropped", None, lost=(Loss("a", "slot-a"),))) is None
    bench.wait(6)
    assert bench.outcome("dropped") == "a"


@given(st.lists(st.tuples(st.sampled_from(["ask", "finish", "wait", "lose"]), st.integers(0, 30))))
def test_places_are_never_exceeded_and_every_request_ends(actions):
    bench = Bench("abc", places=2, max_queue=5, shed_ttft_ms=5000, hold_s=3)
    asked = []
    for action, number in actions:
        if action == "ask":
            asked.append(str(len(asked)))
            bench.ask(asked[-1], text(number % 3, 100 * number))
        elif action == "finish":
            bench.finish(str(number))
        elif action == "wait":
            bench.wait(number / 10)
        else:
            bench.router.close_lane("abc"[number % 3])
        assert all(0 <= lane.in_flight <= 2 for lane in bench.router.lanes.values())
        assert bench.router.num_waiting <= 5
    bench.wait(10)
    assert bench.router.num_waiting == 0
    for name in asked:
        bench.finish(name)
    assert bench.router.load == 0
