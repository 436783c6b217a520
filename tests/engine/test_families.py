"""Every family gives transformers' tokens and logits, on every kind of layout."""

import pytest
import torch

from tests.engine.faults import highest_position_wins_ties, merge_ignores_lse
from tests.engine.kernels.backends import built_extension
from tests.engine.oracle import Oracle, check_every_path
from tests.engine.replica import configure, running, started

DENSE = ["llama", "qwen2", "qwen3"]
MOE = ["qwen3_moe", "granitemoe"]
LATENT = ["deepseek_v3", "deepseek_v32", "glm_moe_dsa"]


def check(oracle, layout, hosts=None, **settings):
    with running(configure(oracle.checkpoint, layout, num_blocks=8, **settings), hosts) as replica:
        check_every_path(replica, oracle)


@pytest.mark.parametrize("layout", ["tp=1", "tp=2,dcp=2", "tp=4,dcp=4"])
@pytest.mark.parametrize("family", DENSE + MOE + LATENT)
def test_each_family_at_one_rank_and_under_dcp(tiny, family, layout):
    check(tiny(family), layout)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "tp=3"),  # One KV head is stored twice, and the other once.
        ("qwen3_moe", "tp=4,dcp=2,ep=4"),  # Ten experts over four ranks.
        ("qwen3_moe", "tp=2,dcp=2,dp=2,ep=2"),  # Experts both dealt out and sliced.
        ("granitemoe", "dp=3"),
        ("deepseek_v3", "tp=3,dcp=3,dp=2,ep=6"),
        ("deepseek_v3", "tp=4,dcp=2,ep=2"),
    ],
)
def test_uneven_splits_and_expert_layouts(tiny, family, layout):
    check(tiny(family), layout)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_next"])
def test_dcp_with_pages_as_served_whose_keys_lie_in_strips(tiny, family):
    built_extension()
    oracle = tiny(family)
    with started(oracle.checkpoint, "tp=2,dcp=2", block_size=16) as replica:
        assert all(paged.in_strips for paged in replica.rank0.caches.paged)
        for _ in "cold", "warm":
            oracle.check(replica.generate([oracle.prompt(n, seed=n) for n in (1, 37, 150)]))


def test_ranks_without_query_heads_still_store_and_attend(tiny):
    oracle = tiny("llama", num_attention_heads=6, num_key_value_heads=3)
    # Two DCP groups of three ranks; the second has one KV head, and so two query heads.
    check(oracle, "tp=6,dcp=3")


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_sparse_mla_on_eight_ranks_far_past_top_k(tiny, family):
    check(tiny(family), "tp=8,dcp=4,ep=4")


def test_mla_on_sixteen_ranks(tiny):
    check(tiny("deepseek_v3", num_attention_heads=16, num_key_value_heads=16), "tp=16,dcp=16")


def test_mla_with_plain_queries_biases_and_paired_halves(tiny):
    oracle = tiny("deepseek_v3", q_lora_rank=None, attention_bias=True, rope_interleave=False)
    check(oracle, "tp=2,dcp=2")


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_a_context_of_many_tiles(tiny, family):
    oracle = tiny(family)
    prompt = oracle.prompt(2200, seed=0)
    limits = {"max_model_len": 2304, "max_num_batched_tokens": 300, "num_blocks": 144}
    with started(oracle.checkpoint, "tp=2,dcp=2", **limits) as replica:
        oracle.check(replica.generate([prompt], max_tokens=3))


def test_two_hosts_of_two_ranks(tiny):
    check(tiny("glm_moe_dsa"), "tp=2,dcp=2,dp=2,ep=4", hosts=("a", "b", "a", "b"))


@pytest.mark.parametrize("family", MOE)
def test_sharded_files_in_transformers_own_naming(tiny, family, tmp_path):
    model = tiny(family).model
    model.save_pretrained(tmp_path, save_original_format=False, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    check(Oracle(tmp_path, model), "tp=2")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_sixteen_bit_weights_and_kv_stay_close(tiny, dtype):
    oracle = tiny("qwen3")
    prompt = oracle.prompt(60, seed=0)
    with started(oracle.checkpoint, "tp=2,dcp=2", weights_dtype=dtype, kv_dtype=dtype) as replica:
        (answer,) = replica.generate([prompt])
    error = (torch.stack(answer.logits) - oracle.logits(prompt, tuple(answer.ids))).abs().max()
    assert 0 < error < {"bf16": 0.15, "fp16": 0.02}[dtype]


@pytest.mark.parametrize(
    ("family", "fault"),
    [(family, merge_ignores_lse) for family in DENSE + MOE + LATENT]
    + [("deepseek_v32", highest_position_wins_ties)],
)
def test_wrong_attention_changes_the_tokens(tiny, family, fault, monkeypatch):
    """The checks above can fail: these checkpoints' tokens depend on attention being right."""
    oracle = tiny(family)
    fault(monkeypatch.setattr)
    with running(configure(oracle.checkpoint, "tp=2,dcp=2"), prepare=fault) as replica:
        (answer,) = replica.generate([oracle.prompt(20, seed=0)], max_tokens=16)
    assert answer.ids != oracle.logits(answer.prompt, tuple(answer.ids)).argmax(-1).tolist()
