"""transformers as the judge, and the conditions under which a replica must agree with it."""

import random
import sys
from contextlib import nullcontext
from functools import cache, partial
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from tests.engine.replica import BLOCK_TOKENS

TOLERANCE = 1e-3


class Oracle:
    def __init__(self, checkpoint, model=None):
        self.checkpoint = checkpoint
        self.model = model or AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        self.logits = cache(self._logits)

    def prompt(self, length, seed):
        vocab_size = self.model.config.get_text_config().vocab_size
        return tuple(random.Random(seed).choices(range(vocab_size), k=length))

    def check(self, answers):
        """Each token is transformers' greedy choice after those before it, from the same logits."""
        assert answers
        for answer in answers:
            expected = self.logits(answer.prompt, tuple(answer.ids))
            assert answer.ids == expected.argmax(-1).tolist()
            actual = torch.stack(answer.logits)
            torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)
            chosen = expected.log_softmax(-1).max(-1).values.tolist()
            for token, logprob in zip(answer.tokens, chosen, strict=True):
                assert token.logprob is None or abs(token.logprob - logprob) < TOLERANCE

    @torch.no_grad()
    def _logits(self, prompt, answer):
        tokens = torch.tensor([prompt + answer[:-1]])
        with lowest_position_wins_ties(self.model):
            return self.model(tokens, use_cache=False, logits_to_keep=len(answer)).logits[0]


def lowest_position_wins_ties(model):
    """By default transformers' sparse models leave ties to `torch.topk`."""
    source = sys.modules[type(model).__module__]
    if not hasattr(source, "select_topk_indices"):
        return nullcontext()
    stable = partial(source.select_topk_indices, deterministic=True)
    return mock.patch.object(source, "select_topk_indices", stable)


def check_every_path(replica, oracle):
    """For a fresh replica with 8 blocks in each attention group."""
    engine, config = replica.engine, replica.rank0.config

    def generate(prompts, max_tokens):
        answers = replica.generate(prompts, max_tokens, logprobs=0)
        oracle.check(answers)
        assert all(len(answer.tokens) == max_tokens for answer in answers)
        return answers

    # Alone, in several chunks, and then again from the prefix cache.
    long = oracle.prompt(4 * BLOCK_TOKENS + 7, seed=1)
    (cold,), (warm,) = generate([long], 3), generate([long], 3)
    assert cold.cached_tokens == 0
    assert warm.cached_tokens > 3 * BLOCK_TOKENS
    assert warm.ids == cold.ids

    # A batch: a prompt so short that most ranks own none of it, and a long turn on a cached prefix.
    turn = long + oracle.prompt(36, seed=2)
    _, extended = generate([oracle.prompt(1, seed=3), turn], 4)
    assert extended.cached_tokens > 3 * BLOCK_TOKENS

    # Prompts that fill every block, so that the first to grow has to preempt another.
    assert engine.stats().preemptions == 0
    room = 2 + 2 * config.settings.speculative_tokens
    prompts = [oracle.prompt(2 * BLOCK_TOKENS - room, 4 + i) for i in range(4 * config.layout.dp)]
    generate(prompts, 2 * room + 2)
    assert engine.stats().preemptions > 0
    assert engine.stats().kv_usage == 0
