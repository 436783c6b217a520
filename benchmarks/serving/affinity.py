"""Prefix hits and later-turn TTFT of conversations over two SmolLM2 replicas, by routing policy.

python -m benchmarks.serving.affinity
"""

from orchestrator.bench import Agents, run_load
from tests.components import SMOLLM
from tests.serving.server import Server

LOAD = Agents(agents=1, turns=4, input_len=256, turn_len=32, output_len=16, groups=5)


def main() -> None:
    print("routing      hit rate  best possible  later-turn TTFT ms: mean    p50")
    for routing in ("prefix", "round-robin"):
        layout = ("--devices", "2xcpu", "--layout", "tp=1,replicas=2")
        with Server.start(SMOLLM, *layout, "--routing", routing) as server:
            run = run_load(server.url, LOAD, seed=0)
        # At best, a later turn finds all but its own new tokens cached.
        best = sum(one.prompt_tokens - LOAD.turn_len for one in run.samples if one.turn)
        best /= sum(one.prompt_tokens for one in run.samples)
        hits, ttft = run.summary.cached_fraction, run.summary.later_ttft_ms
        print(f"{routing:11}  {hits:8.1%}  {best:13.1%}  {ttft.mean:24.0f}  {ttft.p50:5.0f}")


if __name__ == "__main__":
    main()
