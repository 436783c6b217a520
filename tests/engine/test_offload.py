"""Turns that resume from host memory give transformers' tokens and logits."""

import pytest

import orchestrator
from orchestrator.engine.config import EngineConfig
from orchestrator.engine.host_pages import HostPages
from orchestrator.spec.replica_group import ReplicaGroup
from orchestrator.spec.units import MIB
from tests.engine.checkpoints import save_with_mtp
from tests.engine.replica import BLOCK_TOKENS, running, started
from tests.engine.test_speculation import MtpOracle

# The device holds one conversation's blocks and two snapshots.
TIERED = {"num_blocks": 5, "max_num_seqs": 1, "kv_offload_bytes": 4 * MIB}
slow = pytest.mark.slow


def second_turns(replica, oracle):
    """Three agents take turns, so that the device has evicted each when it comes back."""
    prompts = [oracle.prompt(4 * BLOCK_TOKENS + 2, seed) for seed in range(3)]
    firsts = [replica.generate([prompt], 3)[0] for prompt in prompts]
    turns = [(*first.prompt, *first.ids, *oracle.prompt(5, seed=9)) for first in firsts]
    return [replica.generate([turn], 4)[0] for turn in turns]


def check(oracle, layout, **settings):
    with started(oracle.checkpoint, layout, **TIERED | settings) as replica:
        answers = second_turns(replica, oracle)
        stats, config = replica.engine.stats(), replica.rank0.config
    oracle.check(answers)
    block_tokens = config.settings.block_size * config.layout.dcp
    hit = (4 * BLOCK_TOKENS + 1) // block_tokens * block_tokens
    assert [answer.cached_tokens for answer in answers] == [hit] * 3
    assert stats.offloaded_tokens == 3 * hit
    return stats


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "tp=1"),
        ("llama", "tp=2,dcp=2"),
        ("qwen3_next", "tp=2,dcp=2"),
        ("deepseek_v32", "tp=2,dcp=2"),
        pytest.param("llama", "tp=3", marks=slow),
        pytest.param("qwen3_next", "tp=4,dcp=2,ep=4", marks=slow),
        pytest.param("deepseek_v3", "tp=4,dcp=4", marks=slow),
        pytest.param("glm_moe_dsa", "tp=1", marks=slow),
    ],
)
def test_evicted_conversations_resume_from_the_host(tiny, family, layout):
    check(tiny(family), layout)


def test_keys_in_strips_resume_from_the_host_under_dcp(tiny):
    check(tiny("llama"), "tp=2,dcp=2", block_size=16, num_blocks=3)


@slow
def test_drafts_are_as_good_after_a_load(tmp_path):
    save_with_mtp(tmp_path, "deepseek_v3")
    oracle = MtpOracle(tmp_path)
    tiered = check(oracle, "tp=2,dcp=2", speculative_tokens=2)
    with started(tmp_path, num_blocks=32, speculative_tokens=2) as replica:
        second_turns(replica, oracle)
        assert tiered.accepted_tokens == replica.engine.stats().accepted_tokens > 0


def test_an_fp8_cache_comes_back_exactly_with_its_scales(tiny):
    oracle, logits = tiny("llama"), []
    for num_blocks in 5, 32:
        settings = TIERED | {"num_blocks": num_blocks, "kv_dtype": "fp8"}
        with started(oracle.checkpoint, **settings) as replica:
            answers = second_turns(replica, oracle)
            assert bool(replica.engine.stats().offloaded_tokens) == (num_blocks == 5)
        logits.append([row.tolist() for answer in answers for row in answer.logits])
    assert logits[0] == logits[1]


def test_the_checks_fail_if_nothing_is_loaded(tiny, monkeypatch):
    monkeypatch.setattr(HostPages, "load", lambda *_: None)
    with pytest.raises(AssertionError):
        check(tiny("llama"), "tp=1")


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v32"])
def test_a_rank_allocates_the_host_tier_that_was_planned(tiny, family):
    checkpoint = tiny(family).checkpoint
    plan = orchestrator.plan(
        checkpoint,
        "2xcpu",
        layout="tp=2,dcp=2",
        input_len=32,
        output_len=8,
        max_model_len=256,
        kv_cache_bytes=MIB,
        kv_offload_bytes=4 * MIB,
    )
    memory, group = plan.best.memory, ReplicaGroup.of(plan)
    with running(EngineConfig.of(plan.model, group, checkpoint)) as replica:
        caches = replica.rank0.caches
    assert caches.host_pages.nbytes * memory.kv_tokens == memory.offload_tokens * memory.kv_bytes
    total = caches.host_pages.nbytes + sum(states.nbytes for states in caches.host_states)
    assert 0.99 * 4 * MIB < total <= 4 * MIB
