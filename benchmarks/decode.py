"""One stream's decode speed: the built-in engine beside transformers' `generate`.

    python -m benchmarks.decode

Every contender continues the same prompt greedily, in turn, several times. A rate counts the tokens
after the first. transformers gets every core and the better of its two types; the engine gets one
core a rank and the weights as stored. Exits with 1 if the engine is not twice as fast.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation import BaseStreamer

from orchestrator.engine.core import Engine
from orchestrator.spec.generation import Request, Sampling
from tests import components
from tests.engine.replica import started

PROMPT = "Write a long story about a lighthouse keeper who learns to read the weather."
LAYOUTS = ("tp=1", "tp=2", "tp=2,dcp=2")
TARGET_RATIO = 2.0


class Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times_s: list[float] = []

    def put(self, value: object) -> None:
        self.times_s.append(time.perf_counter())

    def end(self) -> None:
        del self.times_s[0]  # The prompt is streamed too.


def transformers_times_s(model: Any, prompt: list[int], tokens: int) -> list[float]:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    clock = Clock()
    limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(torch.tensor([prompt]), do_sample=False, streamer=clock, **limits)
    return clock.times_s


def engine_times_s(engine: Engine, prompt: list[int], tokens: int) -> list[float]:
    torch.set_num_threads(1)
    engine.add(Request("stream", tuple(prompt), Sampling(tokens, temperature=0)))
    times_s = []
    while engine.has_work:
        if engine.step():
            times_s.append(time.perf_counter())
    return times_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    checkpoint = components.checkpoint(components.SMOLLM)
    prompt = AutoTokenizer.from_pretrained(checkpoint).encode(PROMPT)
    contenders: dict[str, Callable[[list[int], int], list[float]]] = {}
    for dtype in "float32", "bfloat16":
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
        contenders[f"transformers, {dtype}"] = partial(transformers_times_s, model)
    with ExitStack() as replicas:
        for layout in LAYOUTS:
            length = len(prompt) + options.tokens
            settings = dict.fromkeys(["dtype", "weights_dtype", "kv_dtype"], "bf16")
            replica = started(
                checkpoint,
                layout,
                num_blocks=length,
                max_model_len=length,
                block_size=16,
                **settings,
            )
            engine = replicas.enter_context(replica).engine
            contenders[f"engine, {layout}"] = partial(engine_times_s, engine)
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(options.repeats):
            for name, run in contenders.items():
                times_s = run(prompt, options.tokens)
                rates[name].append((len(times_s) - 1) / (times_s[-1] - times_s[0]))

    medians = {name: statistics.median(values) for name, values in rates.items()}
    baseline = max(rate for name, rate in medians.items() if name.startswith("transformers"))
    print(f"{components.SMOLLM}, {options.tokens} tokens, median of {options.repeats}")
    for name, rate in medians.items():
        spread = f"{min(rates[name]):.1f} to {max(rates[name]):.1f}"
        print(f"{name:24}{rate:7.1f} tok/s  ({spread})  {rate / baseline:.2f}×")
    slowest = min(rate for name, rate in medians.items() if name.startswith("engine"))
    return int(slowest < TARGET_RATIO * baseline)


if __name__ == "__main__":
    sys.exit(main())
