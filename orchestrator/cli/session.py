"""What `serve` does in the terminal: it reads the flags, shows progress, and waits for Ctrl-C."""

import contextlib
import json
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from orchestrator.report.terminal import print_plan
from orchestrator.serving.config.file import read_config_file
from orchestrator.serving.config.schema import ServiceEntry, read_flags, read_service
from orchestrator.serving.launch import start
from orchestrator.serving.protocol.openai import CHAT, Json
from orchestrator.serving.protocol.specs import Endpoint, ServedModel
from orchestrator.spec.errors import BadInputError, StartError
from orchestrator.spec.replica_group import REPLICA_NOUNS

if TYPE_CHECKING:
    from orchestrator.serving.launch.service import RunningService

_STARTING_POLL_S, _SERVING_POLL_S = 0.1, 1.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(flags: dict[str, Any]) -> None:
    """Serves until interrupted. `flags` holds those that were given."""
    address, verbose = flags.pop("address", None), flags.pop("verbose", False)
    service, endpoint = _read(flags)
    if any(model.devices and model.wants_cluster_devices for model in service.models):
        address = address or "auto"
    console = _Console()
    arguments = (service, endpoint, console.planned, console.say, verbose)
    started = (
        start.on_joined_ray(address, *arguments) if address else start.on_private_ray(*arguments)
    )
    _stop_on_signals()
    with contextlib.suppress(KeyboardInterrupt), started as running:
        try:
            console.until_ready(running)
            console.announce(endpoint)
            console.follow(running)
        finally:
            _ignore_signals()
            console.say("Stopping")
            console.log(running.drain())


def _read(flags: dict[str, Any]) -> tuple[ServiceEntry, Endpoint]:
    host, port = flags.pop("host", None), flags.pop("port", None)
    api_key, admin_key = flags.pop("api_key", None), flags.pop("admin_key", None)
    shared = {name: flags.pop(name) for name in ServiceEntry.model_fields if name in flags}
    if path := flags.pop("config", None):
        if flags:
            flag = "MODEL" if "model" in flags else "--" + min(flags).replace("_", "-")
            raise BadInputError(f"With --config, {flag} belongs in the file, under its model.")
        service, file_host, file_port = read_config_file(path)
        service = read_service({**dict(service), **shared}, "the options")
        file_port = service.gateway_port or file_port
        host, port = host or file_host, file_port if port is None else port
    else:
        service = read_service({"models": [read_flags(flags)], **shared}, "the options")
    port = Endpoint.port if port is None else port
    if not 0 < port < 2**16:
        raise BadInputError(f"--port must be from 1 to 65535, not {port}.")
    return service, service.endpoint(host or Endpoint.host, port, api_key, admin_key)


def _stop_on_signals() -> None:
    def stop(*_: object) -> None:
        _ignore_signals()
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        # Under nohup, a closed terminal is no reason to stop.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)


def _ignore_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def _losing_what_fails(stream: TextIO) -> Iterator[None]:
    """Output that cannot be written, for want of a reader or of disk, must not end the service."""
    try:
        yield
    except OSError:
        # What is still buffered would fail again at the next line, and at exit.
        with Path(os.devnull).open("w") as nowhere:
            original = os.dup(stream.fileno())
            os.dup2(nowhere.fileno(), stream.fileno())
            stream.flush()
            os.dup2(original, stream.fileno())
            os.close(original)


def _print(text: str, stream: TextIO) -> None:
    with _losing_what_fails(stream):
        print(text, file=stream, flush=True)


class _Console:
    """Prints the plan, then each change in the service's status, and the request log."""

    def __init__(self) -> None:
        self._began_s = time.monotonic()
        self._names: list[str] = []
        self._said: dict[tuple[str, ...], str] = {}

    def say(self, text: str) -> None:
        _print(f"[{time.monotonic() - self._began_s:5.1f} s] {text}", sys.stderr)

    def log(self, lines: list[str]) -> None:
        if lines:
            _print("\n".join(lines), sys.stdout)

    def planned(self, model: ServedModel) -> None:
        self._names.append(model.name)
        with _losing_what_fails(sys.stdout):
            print_plan(model.plan, brief=True)
            print(flush=True)

    def until_ready(self, service: "RunningService") -> None:
        while True:
            models = self._poll(service)
            if failed := next((m for m in models if m["change"]["state"] == "failed"), None):
                raise StartError(failed["change"]["detail"])
            if all(m["change"]["state"] == "done" for m in models) and service.is_listening:
                return
            time.sleep(_STARTING_POLL_S)

    def announce(self, endpoint: Endpoint) -> None:
        where = " on the gateways' nodes" if endpoint.dedicated_gateways else ""
        self.say(f"Ready at {endpoint.url}{where}")
        needs_key = endpoint.api_key or endpoint.tenants
        if not (endpoint.is_loopback or needs_key):
            self.say(f"Warning: anyone who can reach {endpoint.host} can use it. Set --api-key.")
        body = {"model": self._names[0], "messages": [{"role": "user", "content": "Hello!"}]}
        key = ' -H "Authorization: Bearer $ORCHESTRATOR_API_KEY"' if needs_key else ""
        _print(
            f"\ncurl {shlex.quote(endpoint.url + CHAT)}{key} -H 'Content-Type: application/json' "
            f"-d {shlex.quote(json.dumps(body))}\n",
            sys.stdout,
        )

    def follow(self, service: "RunningService") -> None:
        while True:
            self._poll(service)
            time.sleep(_SERVING_POLL_S)

    def _poll(self, service: "RunningService") -> list[Json]:
        status, log = service.poll()
        models: list[Json] = status["models"]
        self.log(log)
        news = {key: text for model in models for key, text in _news(model).items() if text}
        if error := (status["tenants"] or {}).get("error"):
            news[("tenants",)] = f"The tenants stay as they were. {error}"
        for key, text in news.items():
            if self._said.get(key) != text:
                self.say(f"{key[0]}: {text}" if len(models) > 1 else text)
        self._said = news
        return models


def _news(model: Json) -> dict[tuple[str, ...], str]:
    """What there is to say of a model, each under a key that stays while its text changes."""
    name, change = model["name"], model["change"]
    news: dict[tuple[str, ...], str] = {(name, "nodes"): model["waiting_for"]}
    if model["unhealthy"]:
        news[name, "health"] = "Unhealthy: a replica does not start, and is tried until it does."
    for failure in model["failures"]:
        news[name, "failure", failure["replica"]] = (
            f"Replica {failure['replica']} failed: {failure['cause']}"
        )
    for replica in model["replicas"]:
        noun = REPLICA_NOUNS[replica["role"]]
        title = f"A {noun}" if replica["state"] == "placing" else f"{noun.title()} {replica['id']}"
        news[name, replica["id"]] = f"{title} is {replica['detail'] or replica['state']}"
        news[name, "warning", replica["id"]] = " ".join(
            f"Warning: {w}" for w in replica["warnings"]
        )
    if change["number"]:
        outcome = {"running": "has begun", "done": "is done", "failed": "failed:"}[change["state"]]
        news[name, "change"] = (
            f"The move to {change['layout']} {outcome} {change['detail']}".strip()
        )
    return news
