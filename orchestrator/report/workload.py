"""A workload in words, for the terminal and the page."""

from orchestrator.spec.units import counted, show_rate
from orchestrator.spec.workload import Workload


def workload_phrases(workload: Workload) -> list[str]:
    phrases = [f"{workload.input_len:,} tokens in, {workload.output_len:,} out"]
    if agents := workload.agents:
        phrases[0] += " on average"
        phrases.append(f"{counted(agents.count, 'agent')} of {counted(agents.turns, 'turn')}")
        phrases += [f"{workload.concurrency:,} at once"] * (workload.concurrency != agents.count)
        phrases += [f"{agents.think_time:g} s between turns"] * bool(agents.think_time)
    elif workload.request_rate:
        phrases.append(f"{show_rate(workload.request_rate)} requests a second")
    else:
        phrases.append(counted(workload.concurrency or 1, "client"))
    if workload.cached_fraction:
        phrases.append(f"{'up to ' * bool(workload.reuse)}{workload.cached_fraction:.0%} cached")
    which = f"p{workload.percentile:g} " if workload.percentile else ""
    targets = ("TTFT", workload.ttft_ms), ("TPOT", workload.tpot_ms)
    return phrases + [f"{which}{name} within {ms:g} ms" for name, ms in targets if ms]
