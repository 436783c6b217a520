"""The planner's first layout on CPUs, beside the best that `tune` measures, for each workload.

    python -m benchmarks.peers.first_pick [--work NAME]

Exits with 1 if a first pick makes under 90% of the best layout's output tokens a second.
"""

import sys
import tempfile

from benchmarks.peers import harness
from benchmarks.peers.llama_cpp import WORKS, plan_for
from orchestrator.bench.tune.tuner import tune

DEFAULT_WORKS = "one stream", "16 streams", "agents"
MIN_SHARE = 0.9


def main() -> int:
    parser = harness.parser_for(__doc__, repeats=1)
    parser.add_argument("--work", action="append", choices=WORKS)
    options = parser.parse_args()
    print(f"{harness.machine()}, median of {options.repeats}")
    verdicts = harness.Verdicts()
    table = [["Work", "Output tok/s, in the planner's order", "First pick against the best", ""]]
    for name in options.work or DEFAULT_WORKS:
        load = WORKS[name].load
        plan, trials = plan_for(load), []
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory() as folder:
                trials += tune(plan, load, folder, say=harness.say).trials
        runs = {
            each.name: [trial.run for trial in trials if trial.candidate.name == each.name]
            for each in plan.candidates
        }
        rates = {layout: harness.middle(its, "output tok/s") for layout, its in runs.items() if its}
        share = rates.get(plan.best.name, 0) / max(rates.values())
        figures = ", ".join(f"`{layout}` {rate:.3g}" for layout, rate in rates.items())
        table.append([name, figures, f"{share:.0%}", verdicts.on(share >= MIN_SHARE)])
    harness.print_table(table)
    return verdicts.exit_status


if __name__ == "__main__":
    sys.exit(main())
