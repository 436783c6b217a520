"""Both transports give exact results, with more ranks than cores too."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.collectives import checks
from tests.engine.collectives.ranks import started, transport
from tests.engine.kernels.backends import built_extension

FP8 = torch.float8_e4m3fn
FLOATS = [torch.float32, torch.float16, torch.bfloat16, FP8]
SLOT_BYTES = 512 << 10

dtypes = st.sampled_from([*FLOATS, torch.int32, torch.int64, torch.uint8])
shapes = st.lists(st.sampled_from([1, 2, 5, 16, 0]), min_size=3, max_size=3)
dims = st.integers(-1, 2)
all_sizes = st.lists(st.integers(0, 4), min_size=16, max_size=16)
few = settings(max_examples=20)


@pytest.fixture(scope="class")
def ranks(request):
    built_extension()
    with started(request.param) as ranks:
        yield ranks


@pytest.mark.parametrize("ranks", ["aa", "a" * 16, "aab"], indirect=True, scope="class")
class TestAnyTransport:
    @few
    @given(shapes, dtypes, dims, all_sizes)
    def test_uneven_gather(self, ranks, shape, dtype, dim, sizes):
        ranks.run(checks.gather, shape, dtype, dim, sizes[: len(ranks.processes)])

    @few
    @given(shapes, dtypes, dims, st.none() | all_sizes)
    def test_gathers_fill_the_tensors_given(self, ranks, shape, dtype, dim, sizes):
        ranks.run(checks.gather_into, shape, dtype, dim, sizes and sizes[: len(ranks.processes)])

    @few
    @given(shapes, dtypes, dims, all_sizes)
    def test_uneven_all_to_all(self, ranks, shape, dtype, dim, sizes):
        ranks.run(checks.scatter, shape, dtype, dim, sizes[: len(ranks.processes)])

    @few
    @given(dims, st.tuples(shapes, dtypes, all_sizes), st.tuples(shapes, dtypes, all_sizes))
    def test_paired_gather_of_anything(self, ranks, dim, first, second):
        cut = [
            (shape, dtype, sizes[: len(ranks.processes)]) for shape, dtype, sizes in (first, second)
        ]
        assert len(set(ranks.run(checks.gather_pair, dim, *cut))) == 1

    @pytest.mark.parametrize("count", [0, 1, 577, 20_011, SLOT_BYTES // 4 + 3])
    def test_every_member_gets_the_same_sum(self, ranks, count):
        assert len(set(ranks.run(checks.reduce, count))) == 1

    def test_messages_arrive_whole_and_in_order(self, ranks):
        followers, messages = range(1, len(ranks.processes)), [b"x" * 3_000_000, b"", b"step"]
        ranks.start(0, checks.send, *messages)
        for message in messages:
            for follower in followers:
                ranks.start(follower, checks.receive)
            assert [ranks.result(follower) for follower in followers] == [message] * len(followers)
        ranks.result(0)


@pytest.mark.parametrize("ranks", ["aaaa"], indirect=True, scope="class")
class TestSharedMemory:
    @pytest.mark.parametrize("first", FLOATS)
    @pytest.mark.parametrize("second", FLOATS)
    def test_a_pair_takes_one_barrier(self, ranks, first, second):
        pair = ((3, 0), first, [32] * 4), ((3, 0), second, [16, 48, 0, 16])
        assert ranks.run(checks.gather_pair, 1, *pair) == [1] * 4

    @pytest.mark.parametrize(
        "odd",
        [
            ((3, 0), torch.bfloat16, [12] * 4),
            ((3, 0), torch.float32, [4, 4, 4, 3]),
            ((3, 0), torch.int32, [4] * 4),
            ((1, 0), torch.float32, [SLOT_BYTES // 4, 0, 0, 0]),
        ],
        ids=["24-byte rows", "one member's rows", "another type", "too large together"],
    )
    def test_any_other_pair_takes_two_exact_gathers(self, ranks, odd):
        plain = ((3, 0), torch.float32, [4] * 4)
        assert ranks.run(checks.gather_pair, 1, plain, odd) == [2] * 4
        assert ranks.run(checks.gather_pair, 1, odd, plain) == [2] * 4

    @pytest.mark.parametrize("dim", [0, 1])
    def test_tensors_larger_than_a_slot(self, ranks, dim):
        for check in checks.gather, checks.scatter:
            ranks.run(check, (7, 7, 9_001), torch.float32, dim, [5, 0, 1, 3])

    def test_no_member_reads_stale_or_early_data(self, ranks):
        ranks.run(checks.race, 1500)


@pytest.mark.parametrize(
    ("size", "barriers"), [(16, 1), pytest.param(17, 2, marks=pytest.mark.slow)]
)
def test_pairs_are_for_up_to_sixteen_ranks(size, barriers):
    built_extension()
    pair = ((2, 0), torch.bfloat16, [8] * size), ((2, 0), torch.float32, [4] * size)
    with started("a" * size) as ranks:
        assert ranks.run(checks.gather_pair, 1, *pair) == [barriers] * size


def test_each_group_gets_the_transport_that_its_hosts_allow():
    built_extension()
    with started("aab") as ranks:
        assert ranks.run(transport) == ["gloo"] * 3
        for rank, members in enumerate([(0, 1), (0, 1), (2,)]):
            ranks.start(rank, transport, members)
        assert [ranks.result(rank) for rank in range(3)] == ["shared memory"] * 2 + ["none"]


def test_shared_memory_needs_neither_memfd_nor_abstract_sockets():
    built_extension()
    with started("aa") as ranks:
        ranks.run(checks.lose_linux)
        assert ranks.run(transport) == ["shared memory"] * 2
        assert ranks.run(checks.add_one) == [2, 2]
