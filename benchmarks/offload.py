"""The TTFT of agents' later turns on the built-in engine, with and without KV offload.

    python -m benchmarks.offload

Agents take turns on a cache that holds one conversation, so each is evicted before it returns.
Every turn goes to both engines. Exits with 1 unless offload halves the TTFT, with equal tokens.
"""

import argparse
import random
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

from orchestrator.engine.core import Engine
from orchestrator.spec.generation import Request, Sampling
from orchestrator.spec.units import GIB
from tests import components
from tests.engine.replica import BLOCK_TOKENS, started

LAYOUTS = ("tp=1", "tp=2,dcp=2")
TURN_TOKENS, OUTPUT_TOKENS = 24, 4
TARGET_RATIO = 0.5


class Turn(NamedTuple):
    ttft_s: float
    tokens: tuple[int, ...]
    cached_tokens: int


def take_turn(engine: Engine, prompt: tuple[int, ...]) -> Turn:
    start_s = time.perf_counter()
    engine.add(Request("turn", prompt, Sampling(OUTPUT_TOKENS, temperature=0)))
    while not (outputs := engine.step()):
        pass
    ttft_s = time.perf_counter() - start_s
    while engine.has_work:
        outputs += engine.step()
    tokens = tuple(token.id for output in outputs for token in output.tokens)
    return Turn(ttft_s, tokens, outputs[0].cached_tokens)


def later_turns(
    checkpoint: Path, layout: str, agents: int, turns: int, input_len: int
) -> list[tuple[Turn, Turn]]:
    """Each turn after an agent's first, without offload and with it."""
    rng = random.Random(0)
    longest = input_len + turns * (TURN_TOKENS + OUTPUT_TOKENS)
    settings = {
        "num_blocks": -(-longest // BLOCK_TOKENS),
        "max_model_len": longest,
        "max_num_batched_tokens": 512,
        "dtype": "bf16",
        "weights_dtype": "bf16",
    }

    def words(count: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(100, 10_000), k=count))

    prompts, pairs = [words(input_len) for _ in range(agents)], []
    with (
        started(checkpoint, layout, **settings) as plain,
        started(checkpoint, layout, kv_offload_bytes=GIB, **settings) as tiered,
    ):
        for _ in range(turns):
            for agent, prompt in enumerate(prompts):
                pairs.append((take_turn(plain.engine, prompt), take_turn(tiered.engine, prompt)))
                prompts[agent] += pairs[-1][0].tokens + words(TURN_TOKENS)
    return pairs[agents:]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--agents", type=int, default=3)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--input-len", type=int, default=512)
    options = parser.parse_args()
    if min(options.agents, options.turns) < 2:
        parser.error("It takes two agents to evict one, and two turns to return.")

    checkpoint, failed = components.checkpoint(components.SMOLLM), False
    print(f"{components.SMOLLM}, means of later turns, without offload and with it")
    for layout in LAYOUTS:
        pairs = later_turns(checkpoint, layout, options.agents, options.turns, options.input_len)
        sides = list(zip(*pairs, strict=True))
        plain_s, tiered_s = (statistics.mean(turn.ttft_s for turn in side) for side in sides)
        cached = [statistics.mean(turn.cached_tokens for turn in side) for side in sides]
        is_equal = all(plain.tokens == tiered.tokens for plain, tiered in pairs)
        print(
            f"{layout:12}TTFT {1e3 * plain_s:.0f} and {1e3 * tiered_s:.0f} ms "
            f"({tiered_s / plain_s:.2f}×), {cached[0]:.0f} and {cached[1]:.0f} tokens cached, "
            f"{'equal' if is_equal else 'DIFFERENT'} tokens"
        )
        failed |= not is_equal or tiered_s > TARGET_RATIO * plain_s
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
