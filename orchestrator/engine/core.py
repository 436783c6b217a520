"""The engine's main loop, on rank 0: schedule, run, sample."""

import socket
from multiprocessing.connection import wait

from orchestrator.backends.builtin import cache
from orchestrator.engine.drafting import draft
from orchestrator.engine.rank import Rank
from orchestrator.engine.roles import ROLES
from orchestrator.engine.scheduling.scheduler import Scheduler
from orchestrator.engine.scheduling.sequence import Sequence
from orchestrator.engine.step import Step
from orchestrator.spec.errors import BadInputError
from orchestrator.spec.generation import EngineStats, Output, Request

# While it can only wait for transfers, the engine steps this often, to show that its ranks live.
_IDLE_STEP_S = 0.1


class Engine:
    """Serves requests on a replica whose other ranks are in `Rank.follow`. Not thread-safe.

    All attention groups step together. One without requests only lends its experts.
    """

    def __init__(self, rank0: Rank) -> None:
        model, layout, settings = rank0.config.model, rank0.config.layout, rank0.config.settings
        device = cache.device_capacity(model, layout, settings)
        host = cache.host_capacity(model, layout, settings)
        self._rank = rank0
        self._schedulers = [Scheduler(settings, layout.dcp, device, host) for _ in range(layout.dp)]
        self._requests: dict[str, tuple[Scheduler, Sequence]] = {}
        self._max_len = min(settings.max_model_len, rank0.kv_tokens // layout.dp)
        self._drafted_tokens = 0
        self._accepted_tokens = 0
        self._role = ROLES[settings.role](rank0, self._schedulers, self.abort)
        self._is_blocked = False

    @property
    def has_work(self) -> bool:
        """Whether there are requests, if only ones whose KV is held for a decoder."""
        return bool(self._requests)

    @property
    def is_decoding(self) -> bool:
        """Whether there are requests, and all are in the batch and past their first token."""
        decoding = sum(one.is_decoding for group in self._schedulers for one in group.running)
        return 0 < decoding == len(self._requests)

    def wait(self, *others: socket.socket) -> None:
        """If only a transfer can bring work, pause until there is news of one or on `others`."""
        if self._is_blocked and self.has_work:
            wait([*self._role.bells, *others], _IDLE_STEP_S)

    def add(self, request: Request) -> None:
        """Queue a request. It ends with "length" if it outgrows the context or the KV cache."""
        self._check(request)
        sequence = Sequence(request, self._max_len, self._rank.config.model.vocab_size)
        scheduler = self._schedulers[request.dp_rank or 0]
        if request.dp_rank is None and len(self._schedulers) > 1:
            scheduler = min(self._schedulers, key=lambda group: group.cost(sequence))
        scheduler.waiting.append(sequence)
        self._requests[request.id] = scheduler, sequence
        self._role.add(request, scheduler, sequence)
        self._is_blocked = False

    def abort(self, request_id: str) -> None:
        """Free a request's index and blocks. One that has already ended is ignored."""
        if request_id in self._requests:
            scheduler, sequence = self._requests.pop(request_id)
            self._role.drop(request_id)
            scheduler.remove(sequence)
            self._is_blocked = False

    def step(self) -> list[Output]:
        """Run one batch. Raises `CollectiveError` if a rank has died."""
        failures = self._role.poll()
        if not self.has_work:
            return failures
        schedules = {scheduler: scheduler.schedule() for scheduler in self._schedulers}
        self._is_blocked = not any(schedule.chunks for schedule in schedules.values())
        self._role.before_step(schedules)
        logits = self._rank.execute(Step([schedule.step() for schedule in schedules.values()]))

        outputs = []
        for schedule in schedules.values():
            for sequence, chunk in schedule.chunks.items():
                rows, logits = logits[: chunk.num_logits], logits[chunk.num_logits :]
                if output := sequence.advance(chunk, rows):
                    outputs.append(output)
                    self._drafted_tokens += chunk.num_logits - 1
                    self._accepted_tokens += len(output.tokens) - 1

        if self._rank.config.settings.speculative_tokens:
            draft(self._rank, schedules)
        for output in outputs:
            if output.finish_reason:
                self.abort(output.request_id)
        return failures + outputs + self._role.after_step(schedules)

    def stats(self) -> EngineStats:
        groups = self._schedulers
        num_blocks = sum(group.pool.num_blocks for group in groups)
        return EngineStats(
            running=sum(len(group.running) + len(group.fetching) for group in groups),
            waiting=sum(len(group.waiting) for group in groups),
            kv_usage=1 - sum(group.pool.num_free for group in groups) / num_blocks,
            prefix_queried_tokens=sum(group.prefix_queried_tokens for group in groups),
            prefix_hit_tokens=sum(group.prefix_hit_tokens for group in groups),
            preemptions=sum(group.preemptions for group in groups),
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
            offloaded_tokens=sum(group.offloaded_tokens for group in groups),
            retention_s=tuple(group.retention_s() for group in groups),
            transferred_tokens=sum(group.transferred_tokens for group in groups),
        )

    def close(self) -> None:
        """Close rank 0, which ends the other ranks' `follow`."""
        self._role.close()
        self._rank.close()

    def _check(self, request: Request) -> None:
        prompt, config = request.prompt + request.generated, self._rank.config
        if request.id in self._requests:
            raise BadInputError(f"Request {request.id!r} is already running. Use another id.")
        if not 0 <= (request.dp_rank or 0) < config.layout.dp:
            raise BadInputError(
                f"dp_rank is {request.dp_rank}. Give one from 0 to {config.layout.dp - 1}."
            )
        if not request.prompt:
            raise BadInputError("The prompt is empty. Give at least one token.")
        if request.remote_decode and (config.settings.role != "prefill" or len(prompt) < 2):
            raise BadInputError("remote_decode needs a prefiller, and two tokens or more.")
        if request.ticket and config.settings.role != "decode":
            raise BadInputError("Only a decoder takes a ticket. Send the request without it.")
        if request.generated and len(request.generated) >= request.sampling.max_tokens:
            raise BadInputError("The answer to resume already has max_tokens. Raise max_tokens.")
        if len(prompt) >= self._max_len:
            by_context = self._max_len == config.settings.max_model_len
            raise BadInputError(
                f"The prompt has {len(prompt)} tokens, but prompt and answer together may have "
                f"only {self._max_len}. Shorten it, or raise "
                + ("--max-model-len." if by_context else "--kv-cache-bytes or dcp.")
            )
        for token in min(prompt), max(prompt):
            if not 0 <= token < config.model.vocab_size:
                raise BadInputError(
                    f"The prompt has token id {token}. "
                    f"This model's ids run from 0 to {config.model.vocab_size - 1}."
                )
