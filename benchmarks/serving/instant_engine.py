"""An engine that computes nothing. It speaks vLLM's HTTP API, and paces its streams in steps."""

import asyncio
import json
import sys
import time

from aiohttp import web

STEP_S = 0.1


def _event(choices: list[object], prompt_tokens: int, generated: int) -> bytes:
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": generated}
    head = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "created": 0, "model": "instant"}
    usage["total_tokens"] = prompt_tokens + generated
    return b"data: %s\n\n" % json.dumps(head | {"choices": choices, "usage": usage}).encode()


async def complete(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    prompt_tokens, tokens = len(body["prompt"]), body["max_tokens"]
    if not body.get("stream"):
        return web.Response(body=_event([{"text": "a"}], prompt_tokens, tokens)[len("data: ") :])
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for number in range(1, tokens + 1):
        if number > 1:
            await asyncio.sleep(STEP_S - time.monotonic() % STEP_S)
        choice = {"index": 0, "text": " word", "logprobs": None, "token_ids": [number]}
        ending = {"finish_reason": "length" if number == tokens else None}
        await response.write(_event([choice | ending], prompt_tokens, number))
    await response.write(_event([], prompt_tokens, tokens) + b"data: [DONE]\n\n")
    return response


async def describe(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "instant"}]})


if __name__ == "__main__":
    application = web.Application()
    application.add_routes([web.post("/v1/completions", complete), web.get("/{any:.*}", describe)])
    web.run_app(application, path=sys.argv[sys.argv.index("--uds") + 1], backlog=1024)
