"""What the ranks run. Each makes every member's input from a seed, and checks its own result."""

import os
import random
import time
from unittest import mock

import torch

from tests.engine.collectives.ranks import everyone


def random_bits(shape, dtype, seed):
    """Any bits at all, NaNs included."""
    generator = torch.Generator().manual_seed(seed)
    count = torch.Size(shape).numel() * dtype.itemsize
    data = torch.randint(256, (count + 8,), dtype=torch.uint8, generator=generator)
    return data[:count].view(dtype).view(shape)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    as_bytes = [
        x.flatten().clone(memory_format=torch.contiguous_format) for x in (actual, expected)
    ]
    assert not actual.numel() or torch.equal(*(x.view(torch.uint8) for x in as_bytes))


def whole_and_part(group, shape, dtype, dim, sizes, seed):
    shape = list(shape)
    shape[dim] = sum(sizes)
    whole = random_bits(shape, dtype, seed)
    return whole, whole.split_with_sizes(sizes, dim)[group.index]


def gather(mesh, shape, dtype, dim, sizes):
    group = everyone(mesh)
    whole, part = whole_and_part(group, shape, dtype, dim, sizes, seed=0)
    assert_same_bits(group.all_gather(part, dim, sizes), whole)


def gather_pair(mesh, dim, first, second):
    """Each of `first` and `second` is a shape, a type and sizes. Returns the barriers passed."""
    group = everyone(mesh)
    one = whole_and_part(group, *first[:2], dim, first[2], seed=1)
    two = whole_and_part(group, *second[:2], dim, second[2], seed=2)
    before = getattr(group, "barriers", 0)
    results = group.all_gather_pair(one[1], two[1], dim, first[2], second[2])
    assert_same_bits(results[0], one[0])
    assert_same_bits(results[1], two[0])
    return getattr(group, "barriers", 0) - before


def gather_into(mesh, shape, dtype, dim, sizes):
    """Into tensors made beforehand. With no `sizes`, every member has two."""
    group = everyone(mesh)
    whole, part = whole_and_part(group, shape, dtype, dim, sizes or [2] * group.size, seed=0)
    alone, *pair = (random_bits(whole.shape, dtype, seed) for seed in (1, 2, 3))
    group.all_gather(part, dim, sizes, alone)
    group.all_gather_pair(part, part, dim, sizes, sizes, tuple(pair))
    for out in alone, *pair:
        assert_same_bits(out, whole)


def scatter(mesh, shape, dtype, dim, sizes):
    group = everyone(mesh)
    inputs = [whole_and_part(group, shape, dtype, dim, sizes, seed) for seed in range(group.size)]
    expected = torch.stack([part for _, part in inputs])
    out = torch.empty(expected.shape, dtype=dtype)
    assert_same_bits(group.all_to_all(inputs[group.index][0], dim, sizes, out), expected)


def reduce(mesh, count):
    """Returns the sum's bytes."""
    group = everyone(mesh)
    terms = torch.randn(group.size, count, generator=torch.Generator().manual_seed(count))
    total = group.all_reduce(terms[group.index].clone())
    assert torch.allclose(total.double(), terms.double().sum(0), atol=1e-5)
    return total.numpy().tobytes()


def race(mesh, steps):
    """Overlapping groups in quick succession, with members that dawdle at random."""
    world, pair = everyone(mesh), mesh.group([mesh.rank & ~1, mesh.rank | 1])
    dawdling = random.Random(mesh.rank)
    for step in range(steps):
        if dawdling.random() < 0.01:
            time.sleep(0.001)
        own = torch.full((1, 64), float(step + mesh.rank))
        assert world.all_gather(own, 0)[:, -1].tolist() == [step + r for r in range(mesh.size)]
        assert pair.all_reduce(own).unique().tolist() == [2 * step + sum(pair.ranks)]


def add_one(mesh, count=1):
    return everyone(mesh).all_reduce(torch.ones(count))[0].item()


def send(mesh, *messages):
    for message in messages:
        mesh.channel(range(mesh.size)).send(message)


def receive(mesh):
    return mesh.channel(range(mesh.size)).receive()


def connect_channel(mesh):
    mesh.channel(range(mesh.size))


def leave(mesh):
    mesh.close()


def shorten_timeout(mesh, timeout_s):
    """For groups and channels still to be made. Starting up may take longer on a busy machine."""
    mesh._timeout_s = timeout_s


def lose_linux(mesh):
    """Takes the path of systems without memfd or abstract sockets."""
    del os.memfd_create
    mock.patch("sys.platform", "darwin").start()
