from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.spec.layout import Layout
from orchestrator.spec.split import Shard, kv_copies


def divisors(number):
    return st.sampled_from([n for n in range(1, number + 1) if number % n == 0])


@st.composite
def attention_splits(draw):
    """Uneven ones too: any tp up to the query heads."""
    kv_heads = draw(st.integers(1, 6))
    query_heads = kv_heads * draw(st.integers(1, 6))
    tp = draw(st.integers(1, query_heads))
    layout = Layout(tp, draw(divisors(tp)))
    return query_heads, kv_heads, [Shard(layout, rank) for rank in range(tp)]


@given(attention_splits())
def test_each_query_head_is_projected_once_beside_its_kv_head(split):
    queries, kv_heads, shards = split
    held = [(head, shard) for shard in shards for head in shard.query_heads(queries, kv_heads)]
    assert [head for head, _ in held] == list(range(queries))
    assert all(head * kv_heads // queries in shard.kv_heads(kv_heads) for head, shard in held)


@given(attention_splits(), st.integers(1, 20))
def test_each_query_head_attends_to_each_token_once(split, tokens):
    queries, kv_heads, shards = split
    attended = Counter(
        (head, token)
        for shard in shards
        for head in shard.gathered_query_heads(queries, kv_heads)
        for token in shard.kv_tokens(tokens)
    )
    assert len(attended) == attended.total() == queries * tokens


@given(attention_splits(), st.integers(1, 20))
def test_kv_copies_counts_what_the_ranks_store(split, tokens):
    _, kv_heads, shards = split
    stored = sum(len(shard.kv_heads(kv_heads)) * len(shard.kv_tokens(tokens)) for shard in shards)
    assert stored / (kv_heads * tokens) == pytest.approx(kv_copies(shards[0].layout, kv_heads))


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.data())
def test_each_column_of_each_expert_in_each_layer_is_held_once(tp, dp, pp, data):
    layout = Layout(tp, 1, dp, data.draw(divisors(tp * dp)), pp)
    layers, experts, width = 4, 17, 19
    held = Counter(
        (layer, expert, column)
        for shard in (Shard(layout, rank) for rank in range(layout.ranks))
        for layer in shard.layers(layers)
        for expert in shard.experts(experts)
        for column in shard.expert_width(width)
    )
    assert len(held) == held.total() == layers * experts * width


def test_maxtext_dcp4_splits_kv_heads_two_ways_and_the_rest_eight():
    shard = Shard(Layout(tp=8, dcp=4, ep=8), rank=5)
    assert (shard.kv_heads(2), list(shard.kv_tokens(10))) == (range(1, 2), [1, 5, 9])
    assert shard.dcp_group == range(4, 8)
    assert shard.query_heads(32, 2) == range(20, 24)
    assert shard.gdn_heads(64) == range(40, 48)
    assert shard.experts(512) == range(320, 384)
