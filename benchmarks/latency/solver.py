"""Robust least squares over the logarithms of some constants, each held near a prior value."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

Vector = NDArray[np.float64]

_NUDGE = 1e-3
_JACOBIANS, _STEPS = 4, 3
_LONGEST_STEP = 0.5


class Prior(NamedTuple):
    """A value expected within a factor of `spread`, and never above `most`."""

    value: float
    spread: float
    most: float = np.inf


def solve(
    errors: Callable[[dict[str, float]], Vector], weights: Vector, priors: Mapping[str, Prior]
) -> dict[str, float]:
    """Minimize the Cauchy loss of `errors`, so that a mislabelled row has little pull.

    `errors` is slow and nearly linear, so each Jacobian serves for several steps.
    """
    centre = np.log([prior.value for prior in priors.values()])
    spread = np.log([prior.spread for prior in priors.values()])
    room = np.log([prior.most for prior in priors.values()])

    def named(point: Vector) -> dict[str, float]:
        return dict(zip(priors, np.exp(point).tolist(), strict=True))

    def step_from(point: Vector, error: Vector, jacobian: Vector) -> Vector:
        def residuals(step: Vector) -> Vector:
            linear = error + jacobian @ step
            robust = np.sign(linear) * np.sqrt(weights * np.log1p(linear**2))
            return np.concatenate([robust, (point + step - centre) / spread])

        bounds = -_LONGEST_STEP, np.minimum(_LONGEST_STEP, room - point)
        return np.array(least_squares(residuals, np.full_like(point, -1e-6), bounds=bounds).x)

    point = centre
    for _ in range(_JACOBIANS):
        error = errors(named(point))
        nudged = [errors(named(point + _NUDGE * axis)) for axis in np.eye(len(point))]
        jacobian = (np.array(nudged) - error).T / _NUDGE
        for _ in range(_STEPS):
            point = point + step_from(point, error, jacobian)
            error = errors(named(point))
    return named(point)
