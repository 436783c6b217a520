"""The built-in engine as a replica runs it: one actor a rank, led through rank 0."""

import asyncio
import shutil
import time
from collections.abc import AsyncGenerator
from dataclasses import replace

from orchestrator.engine.config import Rendezvous
from orchestrator.engine.transfer import ticket as tickets
from orchestrator.serving.cluster.worker_group import WorkerGroup
from orchestrator.serving.engines.builtin import channel
from orchestrator.serving.engines.builtin.prompts import InputProcessor
from orchestrator.serving.engines.builtin.rank_actor import RankActor
from orchestrator.serving.engines.builtin.response_builder import ResponseBuilder
from orchestrator.serving.engines.builtin.schema import AnyParams, read_params
from orchestrator.serving.process.supervised import scratch_folder
from orchestrator.serving.protocol.apis import no_such_api
from orchestrator.serving.protocol.engine import (
    EngineClient,
    EngineInfo,
    EngineLostError,
    EngineRequest,
    EngineStatus,
    KvTransferError,
    Offer,
    Progress,
    RankInfo,
    ResponseChunk,
    Usage,
)
from orchestrator.serving.protocol.openai import CHAT, COMPLETIONS, ApiError
from orchestrator.serving.protocol.specs import ReplicaSpec
from orchestrator.spec.generation import EngineStats, FetchFailed, Output, Prefilled, Request

OutputQueue = asyncio.Queue[tuple[Output, float] | Exception]
"""One request's outputs, each with the time of its step."""


class BuiltinEngine(EngineClient):
    """Turns requests into token ids for rank 0, and its outputs into responses."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self._spec = spec
        self._ranks = WorkerGroup(RankActor, "Rank")
        self._queues: dict[str, OutputQueue] = {}
        self._status = EngineStatus(EngineStats(), 0)
        self._reported_s = 0.0
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None
        self._releases: set[asyncio.Task[None]] = set()
        self._stopped = False

    async def start(self, progress: Progress) -> EngineInfo:
        spec, ranks = self._spec, self._ranks
        progress("starting its ranks")
        workers = await ranks.start(one_per_device=True)
        progress("fetching the checkpoint")
        checkpoints = await ranks.gather(rank.call(RankActor.fetch, spec) for rank in ranks.workers)
        self._inputs = await asyncio.to_thread(
            InputProcessor, checkpoints[0], spec.model.vocab_size, spec.group.settings.max_model_len
        )
        progress("loading weights")
        address, (port,) = await ranks.rendezvous(ports=1)
        rendezvous = Rendezvous(address, port, tuple(worker.node for worker in workers))
        loaded = await ranks.gather(
            worker.call(RankActor.load, spec, checkpoints[rank], rendezvous, rank)
            for rank, worker in enumerate(ranks.workers)
        )
        self._kv_tokens = loaded[0].kv_tokens
        await self._connect()
        warnings = [one.warning for one in loaded] + [self._inputs.tokenizer.warning]
        return EngineInfo(
            ranks=tuple(
                RankInfo(rank, worker.pid, worker.node, worker.address, loaded[rank].kv_bytes)
                for rank, worker in enumerate(workers)
            ),
            kv_tokens=self._kv_tokens,
            models=(spec.served_model_name,),
            warnings=tuple(dict.fromkeys(filter(None, warnings))),
            ticket_lease_s=tickets.LEASE_S,
        )

    async def generate(
        self, request: EngineRequest, offer: Offer | None = None
    ) -> AsyncGenerator[ResponseChunk]:
        parts: list[Request] = []
        unspent_ticket = request.ticket
        try:
            params, parts = await asyncio.to_thread(self._read, request)
            if request.remote_decode:
                yield await self._prefill(request, params, parts)
                return
            model = self._spec.served_model_name
            response = ResponseBuilder(request, model, params, parts, self._inputs.tokenizer)
            queue = self._add([part for part in parts if part.id in response.unfinished])
            while response.unfinished:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                output, at_s = item
                unspent_ticket = b""
                response.add(output, at_s)
                if output.request_id not in response.unfinished:
                    self._abort([output.request_id])
                # A reader that has fallen behind gets all that is waiting in one chunk.
                if queue.empty() and response.unfinished and response.has_events:
                    yield response.take_chunk()
            yield response.take_chunk()
        finally:
            self._abort([part.id for part in parts])
            if unspent_ticket:
                # Rank 0 may never have claimed it. A cancelled task cannot wait for this.
                self._releases.add(releasing := asyncio.create_task(self.release(unspent_ticket)))
                releasing.add_done_callback(self._releases.discard)

    async def release(self, ticket: bytes) -> None:
        await tickets.release(ticket)

    async def status(self) -> EngineStatus:
        # An idle rank 0 sends no reports, while what it has cached grows older.
        stats, since_s = self._status.stats, time.monotonic() - self._reported_s
        ages_s = tuple(None if age_s is None else age_s + since_s for age_s in stats.retention_s)
        return self._status._replace(stats=replace(stats, retention_s=ages_s))

    async def wait_for_failure(self) -> str:
        return await self._ranks.wait_for_failure()

    async def stop(self) -> None:
        self._stopped = True
        for queue in self._queues.values():
            queue.put_nowait(EngineLostError("The replica failed."))
        self._queues.clear()
        if self._listener:
            self._listener.cancel()
        if self._writer:
            self._writer.close()
        self._ranks.shutdown()

    def _read(self, request: EngineRequest) -> tuple[AnyParams, list[Request]]:
        if request.route not in (CHAT, COMPLETIONS):
            raise no_such_api("The built-in engine", request.route)
        params = read_params(request)
        parts = self._inputs.requests(request, params)
        if request.ticket and (self._spec.group.role != "decode" or len(parts) > 1):
            raise KvTransferError("A ticket is for one choice, on a decoder.")
        return params, parts

    def _add(self, parts: list[Request]) -> OutputQueue:
        queue: OutputQueue = asyncio.Queue()
        self._send(channel.Add(tuple(parts)))
        self._queues |= {part.id: queue for part in parts}
        return queue

    async def _prefill(
        self, request: EngineRequest, params: AnyParams, parts: list[Request]
    ) -> ResponseChunk:
        """A ticket, or none if the request is one that its decoder must prefill itself."""
        part, group = parts[0], self._spec.group
        prompt_tokens = sum(len(one.prompt) for one in parts[:: params.n])
        fits = 1 < len(part.prompt) + len(part.generated) < self._kv_tokens // group.layout.dp
        has_ended = any(sent.finished for sent in request.resume)
        if group.role != "prefill" or len(parts) > 1 or has_ended or not fits:
            return ResponseChunk(b"", usage=Usage(prompt_tokens, 0, 0, None))
        try:
            item = await self._add(parts).get()
        except asyncio.CancelledError:
            # Its ticket may have come already, and nobody will use it.
            if part.id not in self._queues and not self._stopped:
                self._send(channel.Abort((part.id,)))
            raise
        if isinstance(item, Exception):
            raise item
        output, _ = item
        assert isinstance(output, Prefilled)
        usage = Usage(prompt_tokens, min(output.cached_tokens, prompt_tokens), 0, output.queue_s)
        return ResponseChunk(output.ticket, usage=usage)

    async def _connect(self) -> None:
        leader, *followers = self._ranks.workers
        streams: asyncio.Future[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = (
            asyncio.Future()
        )
        folder = scratch_folder()
        try:
            path = str(folder / "engine")
            server = await asyncio.start_unix_server(lambda *pair: streams.set_result(pair), path)
            leading = leader.call(RankActor.lead, path)
            self._ranks.run([leading, *(rank.call(RankActor.follow) for rank in followers)])
            reader, self._writer = await self._ranks.unless_failed(streams)
            server.close()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        self._listener = asyncio.create_task(self._listen(reader))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        while True:
            try:
                report = await channel.read_report(reader)
            except (asyncio.IncompleteReadError, ConnectionError):
                return
            self._reported_s = time.monotonic()
            self._status = EngineStatus(report.stats, report.steps)
            for request_id, reason in report.rejected:
                if queue := self._queues.get(request_id):
                    queue.put_nowait(ApiError(400, reason))
            for output, at_s in report.outputs:
                if queue := self._queues.get(output.request_id):
                    if isinstance(output, FetchFailed):
                        reason = f"The prompt's KV could not be fetched: {output.reason}."
                        queue.put_nowait(KvTransferError(reason))
                    else:
                        queue.put_nowait((output, at_s))
                    if output.finish_reason:
                        del self._queues[output.request_id]

    def _abort(self, request_ids: list[str]) -> None:
        running = tuple(name for name in request_ids if self._queues.pop(name, None))
        if running:
            self._send(channel.Abort(running))

    def _send(self, command: channel.Add | channel.Abort) -> None:
        if self._stopped or self._writer is None:
            raise EngineLostError("The replica failed.")
        # If rank 0 has just died, `wait_for_failure` is about to say so, and `stop` to fail this.
        if not self._writer.is_closing():
            self._writer.write(channel.encode(command))
