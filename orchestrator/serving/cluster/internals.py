"""What serving needs of Ray and has no public API for."""

from typing import Any

import ray

ON_HEAD_NODE = {"node:__internal_head__": 0.001}


def has_autoscaler() -> bool:
    from ray._private.state import state

    return state.get_cluster_config() is not None


def keep_replica_on_its_node_address() -> None:
    """Call from a deployment's constructor.

    Serve then opens a gRPC port for the replica on every interface, even in a cluster that is
    otherwise on loopback, and has no option for it.
    """
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    host = ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)  # type: ignore[attr-defined]


def serve_address() -> tuple[str, int] | None:
    """Where Ray Serve listens, if it runs on this cluster."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return (client.http_config.host, client.http_config.port) if client else None


def serve_proxies() -> list[Any]:
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    proxies: dict[str, Any] = ray.get(client._controller.get_proxies.remote()) if client else {}
    return list(proxies.values())


def store(key: str, value: bytes | None) -> None:
    """The cluster's key-value store outlives an actor. None deletes."""
    from ray.experimental import internal_kv

    if value is None:
        internal_kv._internal_kv_del(key)
    else:
        internal_kv._internal_kv_put(key, value)


def recall(key: str) -> bytes | None:
    from ray.experimental import internal_kv

    value: bytes | None = internal_kv._internal_kv_get(key)
    return value
