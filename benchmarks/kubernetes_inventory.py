"""Times the inventory of 1,000 nodes on a real API server, under the chart's ServiceAccount.

usage: ORCHESTRATOR_TEST_DEPLOY_TOOLS=.cache/deploy python -m benchmarks.kubernetes_inventory

Each reading is a new process, so it includes starting Python and importing the client.
"""

import statistics
import sys
import time
from collections.abc import Mapping, Sequence

from tests.deploy import chart, mixed_cluster
from tests.deploy.control_plane import ControlPlane
from tests.deploy.tools import output, program

TARGET_S = 5
RUNS = 5
READ = "from orchestrator.discovery.kubernetes import read_pools; read_pools()"


def time_s(command: Sequence[str], env: Mapping[str, str]) -> float:
    began_s = time.perf_counter()
    output(*command, env=env)
    return time.perf_counter() - began_s


def main() -> None:
    commands = {
        "inventory": [sys.executable, "-c", READ],
        "kubectl": [program("kubectl"), "get", "nodes,pods", "--all-namespaces", "--output=json"],
    }
    with ControlPlane.start(schedules=False) as plane:
        mixed_cluster.populate(plane)
        token = chart.service_account_token(plane, "reader", inventory=True)
        env = plane.env | {"KUBECONFIG": str(plane.kubeconfig_for(token))}
        runs = [[time_s(command, env) for command in commands.values()] for _ in range(RUNS)]
    medians = []
    for name, times_s in zip(commands, zip(*runs, strict=True), strict=True):
        medians.append(statistics.median(times_s))
        print(f"{name}: median {medians[-1]:.2f} s, slowest {max(times_s):.2f} s of {RUNS}")
    print(f"inventory / kubectl: {medians[0] / medians[1]:.2f}")
    if medians[0] >= TARGET_S:
        sys.exit(f"The target of {TARGET_S} s is missed.")


if __name__ == "__main__":
    main()
