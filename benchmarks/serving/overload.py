"""Goodput, TTFT and memory of one SmolLM2 replica at up to 3 times the load that it sustains.

python -m benchmarks.serving.overload
"""

import statistics

from orchestrator.bench import Fixed, run_load
from tests.components import SMOLLM
from tests.serving.server import Server

PLACES, SHED_TTFT_MS, SECONDS = 8, 2000, 20
LENGTHS = {"input_len": 32, "output_len": 16}
FLAGS = ("--devices", "1xcpu", "--max-num-seqs", PLACES, "--shed-ttft-ms", SHED_TTFT_MS)


def main() -> None:
    with Server.start(SMOLLM, *FLAGS) as server:
        # More clients than places, so that no place stands empty between two requests.
        full_batch = Fixed(**LENGTHS, requests=12 * PLACES, concurrency=PLACES + 2)
        # The first run also pays for touching the engine's memory.
        sustainable = max(run_load(server.url, full_batch).summary.turns_s for _ in range(2))
        print(f"sustainable: {sustainable:.2f} requests/s; --shed-ttft-ms {SHED_TTFT_MS}")
        print("load  goodput/s  shed  other errors  p95 TTFT ms  p50 refusal ms  GB beside ranks")
        for times in (1, 2, 3):
            rate = times * sustainable
            load = Fixed(**LENGTHS, requests=round(rate * SECONDS), request_rate=rate)
            run = run_load(server.url, load, ttft_ms=SHED_TTFT_MS)
            shed = [one for one in run.samples if "429" in (one.error or "")]
            ttfts_s = [one.ttft_s for one in run.samples if not one.error]
            refusal_s = statistics.median(one.latency_s for one in shed) if shed else 0
            # A rank's memory grows as it first touches its KV cache.
            ranks = {rank["pid"] for rank in server.ready_replicas[0]["ranks"]}
            held = sum(p.memory_full_info().pss for p in server.processes() if p.pid not in ranks)
            print(
                f"{times:3}×  {run.summary.goodput_s:9.2f}  {len(shed):4}  "
                f"{run.summary.errors - len(shed):12}  "
                f"{statistics.quantiles(ttfts_s, n=20)[-1] * 1000:11.0f}  "
                f"{refusal_s * 1000:14.0f}  {held / 1e9:15.3f}"
            )


if __name__ == "__main__":
    main()
