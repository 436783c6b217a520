"""Honest health: a replica is ready, and stays so, only while it really generates."""

import asyncio
import random
import time
import uuid
from collections.abc import Callable
from contextlib import aclosing

from pydantic_core import from_json

from orchestrator.serving.options import KnownAnswer, ReplicaSpec
from orchestrator.serving.protocol import COMPLETIONS, Call, Engine, EngineLostError, Json, Progress
from orchestrator.serving.wire import ApiError
from orchestrator.spec.errors import StartError
from orchestrator.spec.generation import EngineStats
from orchestrator.spec.plan import Plan

PULSE_S = 0.5
# A CPU prefills some hundred tokens a second, and has no kernels or graphs to set up.
_CPU_WARM_UP_TOKENS = 256
_WARM_UP_OUTPUT_TOKENS = 2
_ANSWER_SLACK_TOKENS = 16


def warm_up_length(plan: Plan) -> int:
    """A full prefill chunk and a block more, so that a prefill also runs over cached context."""
    settings = plan.best.settings
    wanted = settings.max_num_batched_tokens + settings.block_size * plan.best.layout.dcp
    if plan.devices.device.kind == "cpu":
        wanted = min(wanted, _CPU_WARM_UP_TOKENS)
    return max(1, min(wanted, settings.max_model_len - _WARM_UP_OUTPUT_TOKENS))


class Health:
    def __init__(self, engine: Engine, spec: ReplicaSpec) -> None:
        self._engine = engine
        self._spec = spec

    async def prove_ready(self, progress: Progress) -> None:
        length = warm_up_length(self._spec.plan)
        progress(f"warming up with a prompt of {length:,} tokens")
        ordinary_ids = range(min(self._spec.plan.model.vocab_size, 1000))
        prompt = random.Random(0).choices(ordinary_ids, k=length)
        room = self._spec.plan.best.settings.max_model_len - length
        await self._complete(prompt, min(room, _WARM_UP_OUTPUT_TOKENS), ignore_eos=True)
        if known := self._spec.health.known_answer:
            progress("checking the known answer")
            await self._check(known)

    async def watch(self, on_stats: Callable[[EngineStats], None]) -> str:
        """Wait until the engine dies or stalls, then say which."""
        watchers = [
            asyncio.create_task(self._engine.lost()),
            asyncio.create_task(self._stalled(on_stats)),
        ]
        try:
            done, _ = await asyncio.wait(watchers, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for watcher in watchers:
                watcher.cancel()

    async def _stalled(self, on_stats: Callable[[EngineStats], None]) -> str:
        """An idle engine and a stuck one look alike, so a quiet one is given a token to make."""
        limit_s = self._spec.health.stall_timeout_s
        work_done, worked_at = None, time.monotonic()
        probe: asyncio.Task[bool] | None = None
        try:
            while (quiet_s := time.monotonic() - worked_at) < limit_s:
                if quiet_s > limit_s / 3 and (probe is None or probe.done()):
                    probe = asyncio.create_task(self._probe())
                try:
                    pulse = await asyncio.wait_for(self._engine.pulse(), limit_s - quiet_s)
                except (EngineLostError, TimeoutError):
                    pass
                else:
                    on_stats(pulse.stats)
                    if pulse.work_done != work_done:
                        work_done, worked_at = pulse.work_done, time.monotonic()
                await asyncio.sleep(min(PULSE_S, limit_s / 10))
                if probe and probe.done() and probe.result():
                    probe, worked_at = None, time.monotonic()
        finally:
            if probe:
                probe.cancel()
        return (
            f"The engine stalled: it took no step for {limit_s:g} s. "
            "If one step can take that long, raise --stall-timeout."
        )

    async def _probe(self) -> bool:
        """Its token counts as a step, whatever the engine's own counters say."""
        try:
            await self._complete([0], max_tokens=1)
        except (StartError, EngineLostError):
            await asyncio.sleep(1)
            return False
        return True

    async def _check(self, known: KnownAnswer) -> None:
        text = await self._complete(known.prompt, len(known.answer) + _ANSWER_SLACK_TOKENS)
        if known.answer not in text:
            raise StartError(
                f"The known-answer check failed: after {known.prompt!r} the model wrote {text!r}, "
                f"which lacks {known.answer!r}. If it gives that answer on another layout, do not "
                f"use {self._spec.plan.best.layout} with this engine version."
            )

    async def _complete(self, prompt: str | list[int], max_tokens: int, **more: bool) -> str:
        body: Json = {"model": self._spec.served_model_name, "prompt": prompt, **more}
        body |= {"max_tokens": max_tokens, "temperature": 0}
        call = Call(f"health-{uuid.uuid4().hex}", COMPLETIONS, body)
        try:
            async with aclosing(self._engine.generate(call)) as pieces:
                piece = await anext(pieces)
        except ApiError as error:
            piece = error.piece()
        if piece.status != 200 or not (piece.usage and piece.usage.generated_tokens):
            reply = piece.data[:500].decode(errors="replace")
            raise StartError(f"The engine is up but cannot generate. It answered: {reply}")
        text: str = from_json(piece.data)["choices"][0]["text"]
        return text
