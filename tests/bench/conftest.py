import signal
import sys
from typing import NamedTuple

import pytest

from orchestrator.cli.main import main


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `orchestrator` in this process, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    for variable in "ORCHESTRATOR_URL", "ORCHESTRATOR_API_KEY":
        monkeypatch.delenv(variable, raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["orchestrator", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ended(ended.value.code, *capsys.readouterr())

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)
