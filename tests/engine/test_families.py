"""Every family gives transformers' tokens and logits, on every kind of layout."""

import pytest

from tests.engine.oracle import check_every_path
from tests.engine.replica import started

DENSE = ["llama", "qwen2", "qwen3"]
MOE = ["qwen3_moe", "granitemoe"]


@pytest.mark.parametrize("layout", ["tp=1", "tp=2,dcp=2", "tp=4,dcp=4"])
@pytest.mark.parametrize("family", DENSE + MOE + ["deepseek_v3", "deepseek_v32", "glm_moe_dsa"])
def test_matches_transformers(tiny, family, layout):
    oracle = tiny(family)
    with started(oracle.checkpoint, layout, num_blocks=8) as replica:
        check_every_path(replica, oracle)
