"""deploy/compose.yaml, as Compose itself reads it."""

import json

from tests.deploy.tools import ROOT, output, program


def services(**variables):
    flags = ("--file", ROOT / "deploy" / "compose.yaml", "config", "--format=json")
    return json.loads(output(program("docker-compose"), *flags, env=variables))["services"]
