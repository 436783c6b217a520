"""Between any two layouts, each rank of a decoder gets what it holds: all of it, and once."""

from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.engine.caches import Caches
from orchestrator.engine.config import EngineConfig
from orchestrator.engine.layers.gdn import qkv_channels
from orchestrator.engine.step import Transfer
from orchestrator.engine.transfer.resharding import kv_share, state_share
from orchestrator.engine.transfer.tiles import Region
from orchestrator.spec.layout import Layout
from orchestrator.spec.model import DenseMlp, GatedDeltaNet, GroupedAttention, Layer, ModelShape
from orchestrator.spec.settings import Settings
from orchestrator.spec.split import Shard

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
PAGE_SIZES = 1, 2, 3, 5, 16  # At 16, keys are stored transposed.
NUM_PAGES, UNWRITTEN = 40, -1


@st.composite
def groups(draw, max_tp):
    """The ranks of one attention group."""
    tp, dp = draw(st.integers(1, max_tp)), draw(st.integers(1, 2))
    layout = Layout(tp, draw(st.sampled_from([n for n in range(1, tp + 1) if tp % n == 0])), dp)
    return [Shard(layout, rank) for rank in range((dp - 1) * tp, dp * tp)]


@seeded
@given(groups(16), groups(16), st.integers(1, 9), st.integers(0, 70), st.integers(0, 200))
def test_kv_comes_once_from_ranks_that_hold_it_and_copies_share_the_reads(
    sources, targets, kv_heads, start, count
):
    end = start + count
    for target in targets:
        received, sent_by_copies = Counter(), defaultdict(list)
        for source in sources:
            heads, positions = kv_share(source, target, kv_heads, range(start, end))
            assert set(heads) <= set(source.kv_heads(kv_heads))
            assert set(positions) <= set(source.kv_tokens(end))
            received.update(product(heads, positions))
            held = source.kv_heads(kv_heads), source.dcp_rank
            sent_by_copies[held].append(len(heads) * len(positions))
        wanted = [position for position in target.kv_tokens(end) if position >= start]
        assert received == Counter(product(target.kv_heads(kv_heads), wanted))
        assert all(max(counts) - min(counts) <= 1 for counts in sent_by_copies.values())


@seeded
@given(groups(16), groups(16), st.integers(1, 8), st.integers(1, 6))
def test_recurrent_heads_come_once_from_ranks_that_hold_them(sources, targets, keys, per_key):
    sizes = keys, keys * per_key
    for target in (target for target in targets if target.gdn_heads(sizes[1])):
        shares = [state_share(source, target, *sizes) for source in sources]
        for source, share in zip(sources, shares, strict=True):
            assert set(share.key_heads) <= set(source.gdn_key_heads(*sizes))
            assert set(share.value_heads) <= set(source.gdn_heads(sizes[1]))
        assert [h for share in shares for h in share.key_heads] == [*target.gdn_key_heads(*sizes)]
        assert [h for share in shares for h in share.value_heads] == [*target.gdn_heads(sizes[1])]


class Labelled:
    """A rank's caches, for a sequence in which each number says where in the model it belongs."""

    def __init__(self, shard, attention, recurrence, page_size, end, random):
        layers = Layer(attention, DenseMlp(1)), Layer(recurrence, DenseMlp(1))
        model = ModelShape("toy", "Toy", "toy", 1, 7, 999, "float32", layers)
        cache_bytes = NUM_PAGES * page_size * 8 * attention.kv_heads * attention.head_dim
        limits = Settings(999, 2, 16, *["float32"] * 3, page_size, kv_cache_bytes=cache_bytes)
        caches = Caches(EngineConfig(Path(), model, shard.layout, limits), shard, "cpu")
        heads = shard.gdn_heads(recurrence.value_heads)
        key_heads = shard.gdn_key_heads(recurrence.key_heads, recurrence.value_heads)
        self._channels = [n for run in qkv_channels(recurrence, key_heads, heads) for n in run]
        (paged,) = caches.new_paged(attention)
        self.tensors = [*paged.by_page(), *caches.new_states(recurrence, len(self._channels))]
        for tensor in self.tensors:
            tensor.fill_(UNWRITTEN)
        self.shard, self._heads = shard, (shard.kv_heads(attention.kv_heads), heads)
        self._blocks, self._index = random.sample(range(NUM_PAGES), NUM_PAGES), random.randrange(2)
        self.region = Region(caches, shard, Transfer("", self._index, self._blocks, 0, end))

    def label(self, tensors, start):
        keys, values, conv_states, states = tensors
        for index, position in enumerate(self.shard.kv_tokens(self.region.transfer.end)):
            page, offset = divmod(index, keys.shape[2])
            if position >= start:
                labels = 1000 * torch.tensor(self._heads[0])[:, None] + position
                keys[:, self._blocks[page], offset] = labels
                values[:, self._blocks[page], offset] = labels + 0.5
        conv_states[self._index] = torch.tensor(self._channels) + torch.tensor([[0], [0.5]])
        within = torch.arange(states[0, 0].numel()).view_as(states[0, 0])
        states[self._index] = 1000 * torch.tensor(self._heads[1])[:, None, None] + within
        return tensors


@settings(seeded, max_examples=60)
@given(groups(6), groups(6), st.integers(1, 5), st.integers(2, 4), st.randoms(use_true_random=True))
def test_tiles_put_each_number_in_its_place_and_touch_no_other(
    sources, targets, kv_heads, key_heads, random
):
    mixers = GroupedAttention(60, kv_heads, 3), GatedDeltaNet(key_heads, 3 * key_heads, 2, 3, 3)
    start, end = sorted(random.choices(range(NUM_PAGES), k=2))
    senders = [
        Labelled(shard, *mixers, random.choice(PAGE_SIZES), end, random) for shard in sources
    ]
    for sender in senders:
        sender.label(sender.tensors, 0)
    for target in targets:
        receiver = Labelled(target, *mixers, random.choice(PAGE_SIZES), end, random)
        expected = receiver.label([tensor.clone() for tensor in receiver.tensors], start)
        for sender in senders:
            cuts = [one.region.tiles(sender.shard, target, start) for one in (sender, receiver)]
            for sent, received in zip(*cuts, strict=True):
                receiver.region.write(received, bytearray(sender.region.read(sent)))
        assert all(map(torch.equal, receiver.tensors, expected))
