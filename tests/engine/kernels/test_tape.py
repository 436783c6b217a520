import gc
from unittest import mock

import pytest
import torch

from orchestrator.engine import kernels
from orchestrator.engine.layers import decoder
from tests.engine.kernels.backends import built_extension
from tests.engine.kernels.tensors import indices
from tests.engine.replica import started


@pytest.fixture(autouse=True)
def _needs_extension():
    built_extension()


def test_a_replay_reads_the_new_contents_and_keeps_its_tensors_alive():
    torch.manual_seed(0)
    x, out, weight = torch.randn(2, 8), torch.empty(2, 3), torch.randn(6, 8)
    tape = kernels.Tape(lambda: kernels.silu_and_mul(kernels.Linear(weight)(x), out))
    gc.collect()
    expected = kernels.silu_and_mul(kernels.Linear(weight)(x.normal_()))
    assert not torch.equal(out, expected)
    tape.replay()
    assert torch.equal(out, expected)


def test_a_replay_checks_indices_again():
    cache, slots = kernels.PagedKV(1, 4, 1, 2, 0, torch.float32), indices([3])
    tape = kernels.Tape(lambda: cache.store(slots, torch.ones(1, 1, 2)))
    slots += 1
    with pytest.raises(ValueError, match="slots holds 4"):
        tape.replay()


def test_work_that_fails_ends_its_recording():
    with pytest.raises(ValueError, match="already being recorded"):
        kernels.Tape(lambda: kernels.Tape(list))
    kernels.Tape(list).replay()


@pytest.mark.parametrize("layout", ["tp=1", "tp=2,dcp=2"])
def test_replayed_steps_have_the_bits_of_plain_ones(tiny, layout):
    def logits_and_replays(max_rows):
        with (
            mock.patch.object(decoder, "MAX_TAPED_ROWS", max_rows),
            mock.patch.object(kernels.Tape, "replay", autospec=True) as replay,
            started(tiny("qwen3").checkpoint, layout) as replica,
        ):
            replay.side_effect = real_replay
            # All three pairs share a tape, and the last replays it for its prompts too.
            batches = [range(5), range(20, 50)], [range(3, 20), range(7, 9)], [[60], [61]]
            answers = [answer for batch in batches for answer in replica.generate(batch)]
            return torch.stack([row for a in answers for row in a.logits]), replay.call_count

    real_replay = kernels.Tape.replay
    plain, taped = logits_and_replays(0), logits_and_replays(32)
    assert torch.equal(taped[0], plain[0])
    assert plain[1] == 0
    assert taped[1] >= 20
