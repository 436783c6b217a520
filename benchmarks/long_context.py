"""Decode attention over 32,768 tokens, with and without DCP, as a share of its cores' limits.

    python -m benchmarks.long_context

Each rank runs the engine's own attention over enough layers to outgrow the processor's caches, as
a tape and with DCP's two collectives. Bytes are those that all ranks read, copies included. Pages
are in the order in which a long prompt gets them, unless `--shuffle` scatters every one.
"""

import random
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks import limits
from benchmarks.peers import harness
from orchestrator.backends.builtin import cache
from orchestrator.engine import kernels
from orchestrator.engine.batch import Batch
from orchestrator.engine.collectives import Mesh
from orchestrator.engine.config import EngineConfig
from orchestrator.engine.hf_config import HfConfig
from orchestrator.engine.layers.context import RankContext
from orchestrator.engine.layers.dcp import ShardedAttention
from orchestrator.engine.rotary import Rotary
from orchestrator.engine.step import Chunk, GroupStep, Step
from orchestrator.spec.layout import Layout
from orchestrator.spec.model import (
    Attention,
    DenseMlp,
    GroupedAttention,
    LatentAttention,
    Layer,
    ModelShape,
)
from orchestrator.spec.settings import Settings
from orchestrator.spec.split import Shard
from tests.engine.collectives.ranks import started

TOKENS, LAYERS, STEPS = 32_768, 24, 9
SHAPES: dict[str, Attention] = {
    "GQA, 9 heads on 3 of 64": GroupedAttention(9, 3, 64),
    "GQA, 4 heads on 1 of 128": GroupedAttention(4, 1, 128),
    "MLA, 16 heads": LatentAttention(16, None, 512, 128, 64, 128),
}
LAYOUTS = Layout(), Layout(tp=2), Layout(tp=2, dcp=2)
TARGET = 0.8


def one_rank(
    mesh: Mesh, shape: Attention, layout: Layout, shuffle: bool
) -> tuple[float, float, float]:
    """A step's seconds, and this rank's bytes and FLOPs in it."""
    layers = (Layer(shape, DenseMlp(1)),) * LAYERS
    model = ModelShape("attention", "Attention", "attention", 1, 1, TOKENS, "bf16", layers)
    cpu, shard, pages = torch.device("cpu"), Shard(layout, mesh.rank), TOKENS // 16 // layout.dcp
    limited = partial(Settings, TOKENS, 1, 1, "bf16", "bf16", "bf16", 16)
    settings = limited(kv_cache_bytes=pages * cache.block_bytes(model, layout, limited()))
    context = RankContext.join(mesh, EngineConfig(Path(), model, layout, settings), shard, cpu)
    caches = [context.caches.new_paged(shape)[0] for _ in layers]
    paged = caches[0]
    keys = torch.randn(1024, paged.kv_heads, paged.key_dim)
    for each in caches:
        for slots in torch.arange(16 * pages, dtype=torch.int32).split(len(keys)):
            each.store(slots, keys, None if paged.values_in_keys else keys)

    blocks = random.Random(0).sample(range(pages), pages) if shuffle else range(pages)
    batch = Batch(settings, shard, Rotary(HfConfig({}, Path()), 2, cpu), cpu)
    batch.load(Step([GroupStep([Chunk(0, TOKENS - 1, [0], 1, 0, blocks)])]))
    sizes = shape.query_heads, shape.kv_heads
    query = torch.randn(1, len(shard.query_heads(*sizes)), paged.key_dim)
    attentions = [ShardedAttention(shape, each, paged.key_dim**-0.5, context) for each in caches]

    def step() -> None:
        for attention in attentions:
            context.workspace.release()
            # The ranks meet in each layer, as they do after its output projection.
            context.tp.all_reduce(attention(query, batch)[0, 0])

    tape, times_s = kernels.Tape(step), []
    for _ in range(STEPS):
        start_s = time.perf_counter()
        tape.replay()
        times_s.append(time.perf_counter() - start_s)
    token_flops = 2 * len(shard.gathered_query_heads(*sizes)) * (paged.key_dim + paged.value_dim)
    return median(times_s), LAYERS * paged.nbytes, LAYERS * 16 * pages * token_flops


def measure(shape: Attention, layout: Layout, shuffle: bool) -> list[float]:
    """Milliseconds a layer, GB/s, and the shares of both limits."""
    most = limits.measure(layout.ranks)
    with started(["here"] * layout.ranks) as ranks:
        times_s, read_bytes, flops = zip(*ranks.run(one_rank, shape, layout, shuffle), strict=True)
    bytes_s, flops_s = sum(read_bytes) / max(times_s), sum(flops) / max(times_s)
    return [
        max(times_s) / LAYERS * 1e3,
        bytes_s / 1e9,
        bytes_s / most.bytes_s,
        flops_s / most.float32_flops,
    ]


def main() -> int:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--shuffle", action="store_true")
    options = parser.parse_args()
    print(f"{harness.machine()}, median of {options.repeats}")
    verdicts = harness.Verdicts()
    table = [["Heads", "Layout", "ms a layer", "GB/s", "Of bandwidth", "Of float32 rate", ""]]
    for name, shape in SHAPES.items():
        turns = [
            [measure(shape, layout, options.shuffle) for layout in LAYOUTS]
            for _ in range(options.repeats)
        ]
        for layout, *repeats in zip(LAYOUTS, *turns, strict=True):
            ms, rate, of_bandwidth, of_flops = map(median, zip(*repeats, strict=True))
            figures = f"{ms:.2f}", f"{rate:.1f}", f"{of_bandwidth:.0%}", f"{of_flops:.0%}"
            # MLA's arithmetic takes several times as long as its reading could.
            verdict = verdicts.on(of_bandwidth >= TARGET) if name.startswith("GQA") else ""
            table.append([name, f"`{layout}`", *figures, verdict])
    harness.print_table(table)
    return verdicts.exit_status


if __name__ == "__main__":
    sys.exit(main())
