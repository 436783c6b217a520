"""`orchestrator serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator.cli.options import PlanOptions, with_plan_options
from orchestrator.spec import extras


def _option(panel: str, metavar: str | None, description: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=description, rich_help_panel=panel)


Text = str | None
Number = float | None
Count = int | None


@with_plan_options
def serve(
    options: PlanOptions,
    plan: Annotated[Text, _option("Source", "FILE", "Serve a plan saved by `plan -o`.")] = None,
    config: Annotated[
        Path | None, _option("Source", "FILE", "Serve the models of a Ray Serve config file.")
    ] = None,
    vllm_bin: Annotated[Text, _option("Source", "PATH", "The vllm program, on every node.")] = None,
    host: Annotated[Text, _option("Endpoint", "HOST", "Default: 127.0.0.1.", "--host")] = None,
    port: Annotated[Count, _option("Endpoint", "PORT", "Default: 8000.", "--port")] = None,
    served_model_name: Annotated[Text, _option("Endpoint", "NAME", "Default: MODEL.")] = None,
    api_key: Annotated[
        Text, _option("Endpoint", "KEY", "Guards /v1. Also from ORCHESTRATOR_API_KEY.")
    ] = None,
    api_key_file: Annotated[Text, _option("Endpoint", "FILE", "Read the API key here.")] = None,
    admin_key: Annotated[
        Text, _option("Endpoint", "KEY", "Guards /admin. Also from ORCHESTRATOR_ADMIN_KEY.")
    ] = None,
    admin_key_file: Annotated[Text, _option("Endpoint", "FILE", "Read the admin key here.")] = None,
    gateways: Annotated[Count, _option("Endpoint", "N", "Ingress processes. Default: 1.")] = None,
    startup_timeout: Annotated[
        Number, _option("Health", "SECONDS", "For a replica to be ready. Default: 1800.")
    ] = None,
    stall_timeout: Annotated[
        Number, _option("Health", "SECONDS", "For an engine to take a step. Default: 60.")
    ] = None,
    check_prompt: Annotated[
        Text, _option("Health", "TEXT", "A replica completes this before it takes traffic.")
    ] = None,
    check_answer: Annotated[
        Text, _option("Health", "TEXT", "What the completion must hold.")
    ] = None,
    placement_timeout: Annotated[
        Number, _option("Health", "SECONDS", "To wait for nodes. Default: 900 if Ray autoscales.")
    ] = None,
    shed_ttft_ms: Annotated[
        Number, _option("Load", "MS", "Answer 429 to a request that cannot start in this time.")
    ] = None,
    max_queue: Annotated[Count, _option("Load", "N", "Waiting requests. Default: 1024.")] = None,
    hold_timeout: Annotated[
        Number, _option("Load", "SECONDS", "To wait while no replica is ready. Default: 60.")
    ] = None,
    drain_timeout: Annotated[
        Number, _option("Load", "SECONDS", "For a retired replica to finish. Default: 120.")
    ] = None,
    routing: Annotated[Text, _option("Load", "POLICY", "prefix (default) or round-robin.")] = None,
    min_replicas: Annotated[Count, _option("Scaling", "N", "Default: 1.")] = None,
    max_replicas: Annotated[Count, _option("Scaling", "N", "Switches autoscaling on.")] = None,
    scale_up_delay: Annotated[Number, _option("Scaling", "SECONDS", "Default: 10.")] = None,
    scale_down_delay: Annotated[Number, _option("Scaling", "SECONDS", "Default: 300.")] = None,
    auto_apply: Annotated[
        bool, _option("Scaling", None, "Move to the advised layout unasked.", "--auto-apply")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Ray's and vLLM's logs.")] = False,
) -> None:
    """Plan a layout for MODEL, place it with Ray, and serve OpenAI's API until interrupted."""
    flags = {
        name: value for name, value in locals().items() if value is not None and value is not False
    }
    extras.require("Serving", *extras.SERVING_MODULES)
    from orchestrator.cli.session import run

    del flags["options"]
    run(options.given() | flags)
