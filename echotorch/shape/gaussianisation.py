"""Invertible gaussianisation of each variable (Casero 4.7)."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from echotorch.core.validation import Array, Samples, as_rows, as_samples


@dataclass(frozen=True, eq=False)
class Gaussianiser:
    """An increasing piecewise-linear map for each variable, with slope 1 outside the training range.

    Attributes:
        size: the shape of one sample.
        knots: each variable's n distinct values and the normal quantiles that they map to, (2, n).
    """

    size: tuple[int, ...]
    knots: tuple[Array, ...]

    def _transform(self, samples: Samples, direction: int) -> Array:
        rows = as_rows(samples, self.size)
        mapped = np.empty_like(rows)
        for index, knots in enumerate(self.knots):
            source, target = knots[::direction]
            # The shift is constant beyond the end knots, which makes the tails linear.
            mapped[:, index] = rows[:, index] + np.interp(rows[:, index], source, target - source)
        return mapped.reshape(-1, *self.size)

    def forward(self, samples: Samples) -> Array:
        """Return ``samples`` (M, ...) with each variable gaussianised (4.33)."""
        return self._transform(samples, 1)

    def inverse(self, samples: Samples) -> Array:
        """Return the inverse of `forward` for ``samples`` (M, ...)."""
        return self._transform(samples, -1)


def gaussianiser(samples: Samples) -> Gaussianiser:
    """Fit the map that makes each variable of ``samples`` (M, ...) normal, with the same mean and spread."""
    samples, knots = as_samples(samples, 3), []
    for variable in samples.reshape(len(samples), -1).T.astype(np.float64, order="C"):
        values, counts = np.unique(variable, return_counts=True)
        # Mid-ranks keep the extremes finite, and put equal values in the middle of their step.
        ranks = (counts.cumsum() - counts / 2) / len(variable)
        knots.append(np.stack([values, variable.mean() + variable.std() * ndtri(ranks)]))
    return Gaussianiser(samples.shape[1:], tuple(knots))
