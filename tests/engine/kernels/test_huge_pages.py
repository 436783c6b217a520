from itertools import pairwise

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.engine.kernels import huge_pages
from tests.engine.kernels.tensors import formats

counts = st.one_of(st.integers(0, 300), st.just((64 << 20) - 5), st.just((64 << 20) + 5))


@settings(max_examples=20)
@given(st.lists(st.tuples(counts, formats), min_size=2, max_size=5))
def test_tensors_are_aligned_and_never_overlap(requests):
    tensors = [huge_pages.empty(count, 1, dtype=dtype) for count, dtype in requests]
    assert [(len(x), x.dtype) for x in tensors] == requests
    spans = sorted((x.data_ptr(), x.nbytes) for x in tensors if len(x))
    assert all(start % 64 == 0 for start, _ in spans)
    assert all(start + size <= after for (start, size), (after, _) in pairwise(spans))


def test_a_tensor_keeps_its_memory_when_the_mapping_is_used_up():
    kept = huge_pages.empty(1000, dtype=torch.float32).fill_(7)
    huge_pages.empty(64 << 20, dtype=torch.float32)[:1000] = 0
    assert kept.unique().tolist() == [7]
