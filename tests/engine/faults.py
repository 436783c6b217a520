"""Deliberate faults, in a module that a forked rank can import quickly."""

from dataclasses import replace

from orchestrator.engine import kernels
from orchestrator.engine.collectives.group import SoloGroup
from orchestrator.engine.layers.dcp import ShardedAttention
from orchestrator.engine.layers.indexer import Candidates


def merge_ignores_lse(patch=setattr):
    def merge(partials, out, with_lse=False):
        return out.copy_(partials.mean(0)[..., : out.shape[2]].nan_to_num())

    patch(kernels, "merge_attention", merge)


def highest_position_wins_ties(patch=setattr):
    best = Candidates.best

    def mirrored(candidates, count):
        chosen = best(candidates._replace(positions=-candidates.positions), count)
        return chosen._replace(positions=-chosen.positions)

    patch(Candidates, "best", mirrored)


def attention_ignores_dcp(patch=setattr):
    build = ShardedAttention.__init__

    def on_one_device(attention, shape, cache, scale, context):
        alone = SoloGroup([context.shard.rank], 0)
        build(attention, shape, cache, scale, replace(context, dcp=alone))

    patch(ShardedAttention, "__init__", on_one_device)
