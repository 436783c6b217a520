"""The expressions that dashboards and alerts share."""

from dataclasses import dataclass

TTFT = "time_to_first_token_seconds"
TPOT = "time_per_output_token_seconds"
QUEUE = "queue_time_seconds"


@dataclass(frozen=True)
class Series:
    """The service's metrics within `scope`, over `window`, aggregated to the labels in `by`."""

    scope: str
    window: str
    by: str = ""

    def raw(self, metric: str, *matchers: str) -> str:
        return f"orchestrator_{metric}{{{','.join([self.scope, *matchers])}}}"

    def over(self, aggregation: str, expression: str) -> str:
        return f"{aggregation}{f' by ({self.by}) ' if self.by else ''}({expression})"

    def total(self, gauge: str) -> str:
        return self.over("sum", self.raw(gauge))

    def highest(self, gauge: str) -> str:
        return self.over("max", self.raw(gauge))

    def rate(self, counter: str, *matchers: str) -> str:
        return self.over("sum", f"rate({self.raw(f'{counter}_total', *matchers)}[{self.window}])")

    def increase(self, counter: str) -> str:
        return self.over("sum", f"increase({self.raw(f'{counter}_total')}[{self.window}])")

    def mean(self, histogram: str) -> str:
        """Absent, not NaN, while nothing is observed."""
        seconds, count = (
            self.over("sum", f"rate({self.raw(f'{histogram}_{part}')}[{self.window}])")
            for part in ("sum", "count")
        )
        return ratio(seconds, count)

    def percentile(self, percent: int, histogram: str) -> str:
        labels = ", ".join(filter(None, ["le", self.by]))
        buckets = f"sum by ({labels}) (rate({self.raw(f'{histogram}_bucket')}[{self.window}]))"
        return f"histogram_quantile({percent / 100}, {buckets}) >= 0"

    def budget_used(self, histogram: str) -> str:
        """Targets are means, so the budget is the target times the requests."""
        return f"{self.mean(histogram)} / {self.highest(f'target_{histogram}')}"


def ratio(part: str, whole: str) -> str:
    return f"{part} / ({whole} > 0)"
