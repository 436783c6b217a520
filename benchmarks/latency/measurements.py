"""Published measurements, each with the deployment that the planner would assume for it."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.latency.assumptions import ASSUMED, FAMILIES, planned
from orchestrator.planner.latency import Deployment
from orchestrator.spec.layout import Layout
from orchestrator.spec.workload import Workload

# Decode-only runs give a context, and generate too little for it to matter.
_BRIEF_OUTPUT = 256


@dataclass(frozen=True)
class Run:
    """`measured` is keyed by the fields of a `Prediction`. Runs of one `group` are rivals."""

    family: str
    deployment: Deployment
    workload: Workload
    measured: dict[str, float]
    version: str = ""
    group: str | None = None


@dataclass(frozen=True)
class Measurements:
    """`folder` holds `models/` and `measurements/`."""

    folder: Path

    @cached_property
    def closed_loop(self) -> list[Run]:
        """Llama, gpt-oss, DeepSeek, Qwen3.5 and GLM-5 on H100, H200 and B200."""
        return [self._closed_loop_run(row) for row in self._table("latency.tsv")]

    @cached_property
    def dcp_decode(self) -> list[Run]:
        """Kimi-K2.6 on 8 RTX PRO 6000, by `dcp`, context and concurrency."""
        rows = self._table("kimi-dcp-decode.tsv")
        return [self._decode_run(row) for row in rows if row["output_tok_s"]]

    @cached_property
    def reports(self) -> list[Run]:
        """Runs from recipes and pull requests, less those that repeat `closed_loop`."""
        lines = (self.folder / "measurements/layout-comparisons.jsonl").read_text().splitlines()
        rows = [json.loads(line) for line in lines]
        return [self._reported_run(row) for row in rows if "source" not in row]

    @property
    def tpu(self) -> list[Run]:
        return [run for run in self.reports if run.deployment.devices.device.kind == "tpu"]

    def _table(self, name: str) -> Iterator[dict[str, str]]:
        lines = (self.folder / "measurements" / name).read_text().splitlines()
        return csv.DictReader(lines, delimiter="\t")

    def _closed_loop_run(self, row: dict[str, str]) -> Run:
        workload = Workload(int(row["input_len"]), int(row["output_len"]), int(row["concurrency"]))
        deployment = planned(
            self.folder / "models" / row["config"],
            f"{row['tp']}x{row['device']}",
            row["engine"],
            Layout(tp=int(row["tp"]), ep=int(row["ep"])),
            workload,
            weights_dtype=row["weights_dtype"],
        )
        measured = {name: float(row[name]) for name in ("tpot_ms", "ttft_ms")}
        return Run(FAMILIES[row["config"]], deployment, workload, measured, row["engine_version"])

    def _decode_run(self, row: dict[str, str]) -> Run:
        context, clients = int(row["context"].removesuffix("k")) * 1024, int(row["concurrency"])
        workload = Workload(max(1, context), _BRIEF_OUTPUT, clients, cached_fraction=1.0)
        deployment = planned(
            self.folder / "models/moonshotai--Kimi-K2.5",
            "8xRTX-PRO-6000",
            "vllm",
            Layout(tp=8, dcp=int(row["dcp"])),
            workload,
            kv_dtype="fp8",
            memory_utilization=0.96,  # Not reported, but every run that has a figure did fit.
        )
        measured = {"decode_step_ms": 1e3 * clients / float(row["output_tok_s"])}
        return Run("Kimi", deployment, workload, measured, group=f"{row['context']}, {clients}")

    def _reported_run(self, row: dict[str, Any]) -> Run:
        row |= ASSUMED.get(row["group"] or row["device"], {})
        row |= row.get("layouts", {}).get(row["layout"], {})
        workload = Workload(
            row["input_len"],
            row["output_len"],
            row["concurrency"],
            cached_fraction=row.get("cached_fraction", 0.0),
        )
        deployment = planned(
            self.folder / "models" / row["config"],
            row.get("pool", f"{row['devices']}x{row['device']}"),
            "sglang" if row["engine"] == "sglang" else "vllm",
            Layout(**{name: row[name] for name in ("tp", "dcp", "dp", "ep", "pp")}),
            workload,
            weights_dtype=row["weights_dtype"],
            kv_dtype=None if row["kv_dtype"] == "auto" else row["kv_dtype"],
            **row.get("limits", {}),
        )
        if row["total_tok_s"] and not row["output_tok_s"]:
            output_share = workload.output_len / (workload.input_len + workload.output_len)
            row["output_tok_s"] = row["total_tok_s"] * output_share
        measured = {name: row[name] for name in ("tpot_ms", "ttft_ms", "output_tok_s") if row[name]}
        return Run(row["model"], deployment, workload, measured, group=row["group"])
