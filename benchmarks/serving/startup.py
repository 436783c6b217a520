"""How soon `serve` is ready with SmolLM2 cached, and the memory of two ranks with Ray.

python -m benchmarks.serving.startup
"""

import statistics
import time

from tests import components
from tests.serving.server import Server

REPEATS = 3
# How much of a large KV cache is resident cannot be told from outside, so it is kept small.
FLAGS = ("--devices", "2xcpu", "--layout", "tp=2,dcp=2", "--kv-cache-bytes", "16MiB")


def main() -> None:
    components.checkpoint(components.SMOLLM)
    seconds = []
    for _ in range(REPEATS):
        began_s = time.monotonic()
        with Server.start(components.SMOLLM, *FLAGS) as server:
            seconds.append(time.monotonic() - began_s)
            server.complete("Once upon a time", 32)
            memory = [process.memory_full_info() for process in server.processes()]
    print(f"ready after {statistics.median(seconds):.1f} s (median of {REPEATS})")
    print(f"{len(memory)} processes, with 16 MiB of KV cache a rank:")
    print(f"  {sum(one.pss for one in memory) / 1e9:.2f} GB, shared pages counted once (PSS)")
    print(f"  {sum(one.rss for one in memory) / 1e9:.2f} GB, counted in each process (RSS)")


if __name__ == "__main__":
    main()
