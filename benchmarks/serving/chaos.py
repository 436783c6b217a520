"""1,000 requests, 10 killed ranks or replicas, a lost node and 3 changes of layout.

python -m benchmarks.serving.chaos [SEED]
"""

import sys
import tempfile
from pathlib import Path

from tests.serving import chaos
from tests.serving.checkpoints import save_tiny


def main(seed: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = save_tiny(Path(folder), num_key_value_heads=1)
        with chaos.stage(checkpoint) as (cluster, server):
            report = chaos.run(cluster, server, requests=1000, kills=10, layouts=3, seed=seed)
            server.until_idle()
            server.stop()
            left_over = cluster.report()["placement_groups"]
    print(f"{report.requests:,} requests, resumed {report.resumed:.0f} times")
    print(f"failed: {report.failures}")
    print(f"unlike the undisturbed run: {report.wrong_answers}, and {report.ties} after a tie")
    print(f"placement groups left over: {left_over}")
    return 1 if report.failures or report.wrong_answers or left_over else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 0))
