"""Inputs for the kernels, and a comparison that is strict about type and shape."""

import torch
from hypothesis import strategies as st

FP8 = torch.float8_e4m3fn
formats = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, FP8])
seeds = st.integers(0, 2**16)


def indices(values):
    return torch.as_tensor(values).int()


class Canvas:
    """A strided view amid NaNs, which show a read or a write beyond it."""

    def __init__(self, *shape):
        self._whole = torch.full([size + 2 for size in shape], torch.nan)
        self.view = self._whole[(slice(1, -1),) * len(shape)]

    def result(self):
        assert self._whole.isnan().sum() == self._whole.numel() - self.view.numel()
        return self.view


def strided(x):
    return Canvas(*x.shape).view.copy_(x)


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected.float(), rtol=tolerance, atol=tolerance)
