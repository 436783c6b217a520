import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.engine.layers.indexer import Candidates

often_tied = st.sampled_from([0.0, -0.0, 1.0, -1.0]) | st.floats(width=32, allow_nan=False)


@given(st.lists(often_tied, min_size=1, max_size=40), st.integers(1, 45), st.integers(1, 8))
def test_the_best_of_each_ranks_best_are_the_global_best(scores, k, dcp):
    positions = torch.arange(len(scores), dtype=torch.int32)[None]
    every = Candidates(torch.tensor([scores]), positions)
    shares = [Candidates(*(x[:, rank::dcp] for x in every)) for rank in range(dcp)]
    local = [share.best(min(k, share.scores.shape[1])) for share in shares]
    merged = Candidates.concatenated(local, 1).best(min(k, len(scores)))

    expected = sorted(range(len(scores)), key=lambda position: -scores[position])[:k]
    assert sorted(merged.positions[0].tolist()) == sorted(expected)
