"""Loads a LoRA adapter on all of a model's replicas, or on none."""

import asyncio
import re
from collections.abc import Callable, Collection

from orchestrator.serving.controller.replica_set import ReplicaSet
from orchestrator.serving.protocol.control import Heartbeat
from orchestrator.serving.protocol.openai import ApiError, Json

LOAD_S = 300.0
MAX_ADAPTERS = 1000
_POLL_S = 0.1
_NAME = re.compile(r"[\w.:@/-]{1,200}", re.ASCII)
_MAX_PATH = 4096


def read_request(body: Json) -> tuple[str, str]:
    """The name and path of `POST /admin/adapters`."""
    name, path = body.get("name"), body.get("path")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        message = "name must be up to 200 letters, digits or any of . _ - : @ /, like sql-v2."
        raise ApiError(400, message, "name")
    if not (isinstance(path, str) and 0 < len(path) <= _MAX_PATH and path.isprintable()):
        message = "path must be the adapter's folder on every node, or its id on the Hub."
        raise ApiError(400, message, "path")
    return name, path


def describe(replicas: ReplicaSet, name: str) -> Json:
    """One entry of `/admin/adapters`. One from the engine's own flags has no path."""
    return {
        "name": name,
        "path": replicas.lora_paths.get(name),
        "model": replicas.spec.name,
        "replicas": [one.id for one in _heartbeats(replicas) if name in one.loaded_adapters],
    }


async def load(
    replicas: ReplicaSet, name: str, path: str, taken: Collection[str], save: Callable[[], None]
) -> None:
    """Returns once every ready replica has it. Raises `ApiError`, and drops it, if one cannot."""
    if name in taken and replicas.lora_paths.get(name) != path:
        message = f"{name} is already served. Choose another name, or delete that adapter first."
        raise ApiError(409, message, "name")
    _check_can_load(replicas)
    is_new = name not in replicas.lora_paths
    replicas.lora_paths[name] = path
    try:
        async with asyncio.timeout(LOAD_S):
            while not _is_loaded(replicas, name, path):
                await asyncio.sleep(_POLL_S)
    except (ApiError, TimeoutError) as error:
        if is_new:
            await unload(replicas, name, save)
        if isinstance(error, TimeoutError):
            raise ApiError(504, f"{name} did not load within {LOAD_S:g} s.") from None
        raise
    replicas.lora_adapters.add(name)
    save()


async def unload(replicas: ReplicaSet, name: str, save: Callable[[], None]) -> None:
    """Returns once the replicas have let go of it, so that loading it again reads its files."""
    replicas.lora_paths.pop(name, None)
    replicas.lora_adapters.discard(name)
    save()
    for _ in range(round(LOAD_S / _POLL_S)):
        if name in replicas.lora_paths or all(
            name not in one.lora for one in _heartbeats(replicas)
        ):
            return
        await asyncio.sleep(_POLL_S)


def _heartbeats(replicas: ReplicaSet) -> list[Heartbeat]:
    return [slot.heartbeat for slot in replicas.ready if slot.heartbeat]


def _check_can_load(replicas: ReplicaSet) -> None:
    beats = _heartbeats(replicas)
    if not beats:
        raise ApiError(503, "No replica is ready to load it. Try again later.", retry_after_s=5)
    if not all(one.info.loads_lora_adapters for one in beats):
        raise ApiError(
            400,
            f"{replicas.spec.name} cannot load adapters while it runs. Serve it with "
            "--engine vllm, and with --enable-lora after --, on one API server.",
        )
    if len(replicas.lora_paths) >= MAX_ADAPTERS:
        raise ApiError(400, f"It has {MAX_ADAPTERS:,} adapters, which is the most. Delete one.")


def _is_loaded(replicas: ReplicaSet, name: str, path: str) -> bool:
    if replicas.lora_paths.get(name) != path:
        raise ApiError(409, f"{name} was deleted while it loaded.")
    states = [one.lora.get(name) for one in _heartbeats(replicas)]
    own = [state for state in states if state and state.path == path]
    if error := next((state.error for state in own if state.error), None):
        raise ApiError(400, f"{name} could not be loaded: {error}", "path")
    return bool(own) and len(own) == len(states)
