from pathlib import Path

import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.engine.batch import Batch
from orchestrator.engine.hf_config import HfConfig
from orchestrator.engine.kernels.tape import MAX_TAPED_ROWS
from orchestrator.engine.rotary import Rotary
from orchestrator.engine.step import Chunk, GroupStep, Step
from orchestrator.spec.layout import Layout
from orchestrator.spec.settings import Settings
from orchestrator.spec.split import Shard

CPU = torch.device("cpu")


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 80)), max_size=4), st.data())
def test_of_a_long_chunk_a_rank_projects_just_the_rows_that_it_stores(spans, data):
    dcp = data.draw(st.sampled_from([2, 3, 40]))
    shard = Shard(Layout(tp=dcp, dcp=dcp), data.draw(st.integers(0, dcp - 1)))
    settings = Settings(256, 4, 320, *["float32"] * 3)
    batch = Batch(settings, shard, Rotary(HfConfig({}, Path()), 2, CPU), CPU)
    chunks = [Chunk(index, start, [0] * count, 0) for index, (start, count) in enumerate(spans)]
    batch.load(Step([GroupStep(chunks)]))

    projected = [row for rows in batch.stored_rows() for row in range(batch.num_rows)[rows]]
    assert projected == [
        row
        for _, rows in batch.row_ranges()
        for row in rows
        if len(rows) <= MAX_TAPED_ROWS or batch.slots[row] >= 0
    ]
