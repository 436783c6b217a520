"""When rank 0 reports: a real engine on a clock that only its steps move."""

import contextlib
import pickle
import socket

import pytest

from orchestrator.serving.engines.builtin import channel
from orchestrator.serving.engines.builtin.engine_loop import STREAM_INTERVAL_S, run_engine
from orchestrator.spec.generation import Request, Sampling
from tests.engine.checkpoints import random_model
from tests.engine.replica import started


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    random_model("llama").save_pretrained(folder)
    return folder


def add(name, max_tokens, prompt_tokens=5):
    request = Request(name, (1,) * prompt_tokens, Sampling(max_tokens, temperature=0))
    return channel.Add((request,))


def reports(checkpoint, step_s, commands):
    """Each report with the number of steps run when it was sent. `commands` come after a step."""
    sent, steps = [], []

    class Recording(socket.socket):
        def sendall(self, data):
            sent.append((len(steps), pickle.loads(data[8:])))
            if not engine.has_work:
                raise EOFError

    near, far = socket.socketpair()
    with started(checkpoint) as replica, near, Recording(fileno=far.detach()) as connection:
        engine, step = replica.engine, replica.engine.step

        def counted_step():
            steps.append(step())
            if command := commands.get(len(steps)):
                near.sendall(channel.encode(command))
            return steps[-1]

        engine.step = counted_step
        near.sendall(channel.encode(commands[0]))
        with contextlib.suppress(EOFError):
            run_engine(engine, connection, clock=lambda: len(steps) * step_s)
    made = [(output, n * step_s) for n, outputs in enumerate(steps, 1) for output in outputs]
    assert [pair for _, report in sent for pair in report.outputs] == made
    return sent


@pytest.mark.parametrize(
    ("share", "expected"), [(0.3, [1, 4, 7, 9]), (0.6, range(1, 10)), (0.01, [1, 9])]
)
def test_quick_steps_share_a_report_but_the_first_and_last_token_never_wait(
    checkpoint, share, expected
):
    sent = reports(checkpoint, share * STREAM_INTERVAL_S, {0: add("a", 9)})
    assert [steps for steps, _ in sent] == list(expected)


def test_no_token_waits_behind_a_prefill_or_for_another_request(checkpoint):
    sent = reports(checkpoint, 1e-6, {0: add("a", 12), 3: add("b", 4, prompt_tokens=60)})
    assert [steps for steps, _ in sent] == [1, 3, 4, 5, 8, 12]


def test_a_refusal_is_reported_while_others_decode(checkpoint):
    sent = reports(checkpoint, 1e-6, {0: add("a", 9), 3: add("b", 1, prompt_tokens=0)})
    assert [(steps, report.rejected[0][0]) for steps, report in sent if report.rejected] == [
        (4, "b")
    ]
