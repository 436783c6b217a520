"""DCP against plain TP on real vLLM and two real GPUs."""

import shutil
import subprocess

import pytest

from tests import components
from tests.serving.checkpoints import save_tiny
from tests.serving.server import Server

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

# In bf16, a different order of sums can flip a choice that is closer than this.
NEAR_TIE = 0.1
PROMPTS = [list(range(1000, 1000 + length)) for length in (1, 17, 300, 3000)]


def answers(server):
    asked = {"logprobs": 2, "return_token_ids": True, "ignore_eos": True}
    return [server.complete(prompt, 32, **asked)["choices"][0] for prompt in PROMPTS]


def test_dcp_gives_the_tokens_of_plain_tp(tmp_path):
    listed = shutil.which("nvidia-smi") and subprocess.getoutput("nvidia-smi --list-gpus")
    if (listed or "").count("GPU ") < 2:
        components.missing("This test needs two NVIDIA GPUs.")
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
    checkpoint = save_tiny(tmp_path, "qwen3", num_key_value_heads=1, **sizes)
    flags = ("--engine", "vllm", "--dtype", "bf16", "--max-model-len", 4096)
    with Server.start(checkpoint, *flags, "--layout", "tp=2,replicas=1") as server:
        plain, (tp,) = answers(server), server.ready_replicas
        assert server.apply(tp=2, dcp=2, replicas=1)["state"] == "done"
        sharded, (dcp,) = answers(server), server.ready_replicas

    assert dcp["kv_tokens"] > 1.8 * tp["kv_tokens"]
    agreed = 0
    for one, other in zip(plain, sharded, strict=True):
        for position, token in enumerate(one["token_ids"]):
            if token != other["token_ids"][position]:
                first, second = sorted(one["logprobs"]["top_logprobs"][position].values())[:-3:-1]
                assert first - second < NEAR_TIE
                break
            agreed += 1
    assert agreed >= 4 * len(PROMPTS)
