"""A request inside the engine."""

import hashlib
import time
from array import array
from itertools import zip_longest

from orchestrator.engine.sampling import Logits, Sampler
from orchestrator.engine.step import Chunk
from orchestrator.spec.generation import FinishReason, Output, Request


class Sequence:
    """A request's tokens, blocks and sampling state.

    The first `num_computed` of `tokens` are in the cache; `drafts` are guesses at the next.

    A prefiller leaves the last `num_left_to_decoder`. On the decoder it `awaits_kv` of the others.
    """

    def __init__(self, request: Request, max_len: int, vocab_size: int) -> None:
        self.id = request.id
        self.tokens = [*request.prompt, *request.generated]
        self.drafts: list[int] = []
        self.num_computed = 0
        self.finish_reason: FinishReason | None = None
        self.num_left_to_decoder = 0
        self.awaits_kv = bool(request.ticket)
        self._sampler = Sampler(request, vocab_size)
        self._stop_token_ids = request.sampling.stop_token_ids
        self._max_len = min(max_len, len(request.prompt) + request.sampling.max_tokens)
        self._num_given = len(self.tokens)
        self._hashes: list[bytes] = []
        self._root_hash = _root_hash(request.cache_salt)

        self.arrival_s = time.monotonic()
        self.queue_s: float | None = None
        self.cached_tokens = 0

        self.req_index = 0
        self.blocks: list[int] = []
        self.num_sent_blocks = 0
        self.num_shared_blocks = 0

    @property
    def num_to_compute(self) -> int:
        return len(self.tokens) - self.num_left_to_decoder

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_left_to_decoder - self.num_computed

    @property
    def is_decoding(self) -> bool:
        """Whether it has sampled a token, and has only that one to compute."""
        return len(self.tokens) > self._num_given and self.num_pending == 1

    @property
    def num_remaining(self) -> int:
        """How many more tokens it may generate."""
        return 0 if self.finish_reason else self._max_len - len(self.tokens)

    def digest(self) -> str:
        """The hash of the salt and all tokens, which is the same under any layout."""
        return hashlib.blake2s(self._root_hash + array("i", self.tokens).tobytes()).hexdigest()

    def block_hash(self, index: int, block_tokens: int, lookahead: int) -> bytes:
        """The hash of the salt, all tokens up to the end of a block, and `lookahead` more."""
        while len(self._hashes) <= index:
            start = len(self._hashes) * block_tokens
            tokens = array("i", self.tokens[start : start + block_tokens + lookahead])
            parent = self._hashes[-1] if self._hashes else self._root_hash
            self._hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return self._hashes[index]

    def chunk(self, start: int, tokens: list[int], num_logits: int, hidden_row: int = 0) -> Chunk:
        """Rows to run, with the blocks that the ranks have not yet heard of."""
        first, self.num_sent_blocks = self.num_sent_blocks, len(self.blocks)
        return Chunk(
            self.req_index, start, tokens, num_logits, first, self.blocks[first:], hidden_row
        )

    def advance(self, chunk: Chunk, logits: Logits) -> Output | None:
        """Take in a chunk's result: sample its rows for as long as the drafts were right.

        Each token is drawn as it would be without drafts, so they cannot change the output. The KV
        of a rejected draft lies past `num_computed`, where no row looks and its owner next writes.
        """
        if not chunk.num_logits:
            self.num_computed = chunk.end
            return None
        new_tokens = []
        for row, draft in zip_longest(logits, self.drafts):
            token = self._sampler.sample(row, self.tokens)
            new_tokens.append(token)
            self.tokens.append(token.id)
            if token.id in self._stop_token_ids:
                self.finish_reason = "stop"
            elif not self.num_remaining:
                self.finish_reason = "length"
            if self.finish_reason or token.id != draft:
                break
        self.drafts = []
        self.num_computed = len(self.tokens) - 1
        return Output(
            self.id, tuple(new_tokens), self.finish_reason, self.cached_tokens, self.queue_s or 0.0
        )


def _root_hash(salt: str | None) -> bytes:
    # Not the blocks' function, or a chosen salt could pose as somebody's first block.
    return hashlib.blake2s((salt or "").encode(errors="surrogatepass")).digest()
