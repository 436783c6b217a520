"""The generated dashboards, and their queries as Grafana would send them."""

import json
from string import Template

from tests.deploy.tools import ROOT

BOARDS = {path.stem: json.loads(path.read_text()) for path in (ROOT / "dashboards").glob("*.json")}


def panels(board):
    return [panel for panel in BOARDS[board]["panels"] if panel["type"] != "row"]


def panel(board, title):
    (found,) = [one for one in panels(board) if one["title"] == title]
    return found


def filled(query, model, range_s):
    """For a scrape every second, outside Kubernetes, with the namespace left at "All"."""
    return Template(query).substitute(
        namespace=".*",
        job="orchestrator",
        model=model,
        __range=f"{range_s}s",
        __rate_interval="4s",
        __interval="1s",
    )
