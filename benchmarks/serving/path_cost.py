"""CPU time for each token on the serving path, with an instant engine and 256 paced streams.

    python -m benchmarks.serving.path_cost

Every process of the service counts, Ray's daemons too, and so does the start of each request.
"""

import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.serving import instant_engine
from orchestrator.bench import Fixed, run_load
from tests.components import SMOLLM
from tests.serving.server import Server

STREAMS, TOKENS, REPEATS = 256, 128, 3
TARGET_MS = 0.25
ENGINE_NAME = "vllm"


@contextmanager
def instant_server() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        engine = Path(folder) / ENGINE_NAME
        engine.write_text(f"#!{sys.executable}\n{Path(instant_engine.__file__).read_text()}")
        engine.chmod(0o755)
        flags = ("--engine", "vllm", "--vllm-bin", engine, "--engine-version", "0.32.0")
        sizes = ("--devices", "1xcpu", "--max-num-seqs", STREAMS)
        with Server.start(SMOLLM, "--served-model-name", "instant", *flags, *sizes) as server:
            yield server


def cpu_seconds(server: Server) -> Counter[str]:
    spent: Counter[str] = Counter()
    for process in server.processes():
        if process.name() != ENGINE_NAME:
            title = process.cmdline()[0].split(".")[0]
            spent[title if title.startswith("ray::") else process.name()] += sum(
                process.cpu_times()[:2]
            )
    return spent


def main() -> int:
    load = Fixed(input_len=32, output_len=TOKENS, requests=STREAMS, concurrency=STREAMS)
    with instant_server() as server:
        costs = []
        for _ in range(REPEATS):
            before = cpu_seconds(server)
            summary = run_load(server.url, load).summary
            assert summary.output_tokens == STREAMS * TOKENS
            spent = cpu_seconds(server) - before
            costs.append(spent.total() * 1000 / summary.output_tokens)
    listed = ", ".join(f"{cost:.3f}" for cost in costs)
    print(f"{statistics.median(costs):.3f} ms of CPU a token, the median of {listed}")
    print(f"TPOT {summary.tpot_ms.mean:.1f} ms, paced at {instant_engine.STEP_S * 1000:.0f} ms")
    for name, seconds in spent.most_common(6):
        print(f"  {seconds * 1000 / summary.output_tokens:.3f} {name}")
    return statistics.median(costs) >= TARGET_MS


if __name__ == "__main__":
    sys.exit(main())
