"""The outside programs that scripts/install-deploy-tools installs."""

import subprocess
from pathlib import Path

from tests import components

ROOT = Path(__file__).parents[2]


def program(name):
    what = "what scripts/install-deploy-tools made, or run make test-deploy"
    return str(components.folder_from("ORCHESTRATOR_TEST_DEPLOY_TOOLS", what) / "bin" / name)


def attempt(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def output(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout
