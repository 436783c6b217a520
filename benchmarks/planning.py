"""Time and peak memory of the whole `orchestrator plan` command, beside a bare Python's start.

usage: python benchmarks/planning.py
"""

import os
import subprocess
import sys
from statistics import median
from time import perf_counter

RUNS = 3
CASES = (
    "Qwen/Qwen3.5-397B-A17B-FP8 --devices tpu7x-8",
    "zai-org/GLM-5.2-FP8 --devices 8xH200",
    "zai-org/GLM-5.2-FP8 --devices 8xH200 --request-rate 2 --ttft-ms 900 --tpot-ms 25",
    "deepseek-ai/DeepSeek-V3 --devices 1024xH100",
    "Qwen/Qwen3.5-397B-A17B-FP8 --devices 1024xH200 --engine sglang",
    "zai-org/GLM-5.2-FP8 --devices 1024xGB200 --engine-version 0.35.0",
    "moonshotai/Kimi-K2-Thinking --devices 1024xGB200 --concurrency 50000 --input-len 32k"
    " --tpot-ms 30",
)


def run_once(command: list[str]) -> tuple[float, float]:
    """Seconds and megabytes."""
    start = perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return perf_counter() - start, usage.ru_maxrss * unit_bytes / 1e6


def report(name: str, command: list[str]) -> None:
    seconds, megabytes = zip(*(run_once(command) for _ in range(RUNS)), strict=True)
    print(f"{median(seconds):5.2f} s {max(megabytes):4.0f} MB  {name}")


if __name__ == "__main__":
    report("python -c pass", [sys.executable, "-c", "pass"])
    for case in CASES:
        report(case, ["orchestrator", "plan", *case.split(), "--json"])
