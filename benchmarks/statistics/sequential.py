"""Bounds and tests on a rate that stay valid however often they are looked at.

All rest on one fact. If each observation is 1 with a chance of at most p, then exp(t * ones) / (1 + p * (e^t - 1))^n
is a supermartingale for any tilt t > 0, and by Ville's inequality it ever reaches 1/alpha with a chance of at most
alpha. The logarithm of the divisor is concave in p, so a bound also holds for the mean of a chance that drifts.

The functions take arrays, with time on the last axis.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

SPLIT_EVERY = 100
"""A shift is looked for after each such number of observations."""
_TILTS = 4 / 2.0 ** np.arange(10)
"""The largest suits a handful of observations, and the smallest a million."""
_MEDIAN_START = 200
"""Half of the weight of the test for a rise is on one that begins within this many observations."""


def share_of(rank: ArrayLike) -> Floats:
    """1/2, 1/6, 1/12 and so on from rank 0. They add up to 1, so tests can be added without end."""
    place = np.asarray(rank, dtype=float)
    return np.asarray(1 / ((place + 1) * (place + 2)))


def lower_bound(ones: ArrayLike, count: ArrayLike, alpha: ArrayLike) -> Floats:
    """The chance that it is ever above the true rate is at most `alpha`."""
    cost, divisor = np.log(len(_TILTS) / np.asarray(alpha)), np.maximum(count, 1)
    bounds = [np.expm1((tilt * np.asarray(ones) - cost) / divisor) / np.expm1(tilt) for tilt in _TILTS]
    best: Floats = np.maximum(np.max(bounds, axis=0), 0)
    return best


def upper_bound(ones: ArrayLike, count: ArrayLike, alpha: ArrayLike) -> Floats:
    return 1 - lower_bound(np.subtract(count, ones), count, alpha)


def has_risen(observed: ArrayLike, limit: float, alpha: float) -> NDArray[np.bool_]:
    """After each observation, whether the rate is shown to have been above `limit` since some point.

    It averages the supermartingales of all tilts and all starting points, so a long good stretch hides no rise.
    """
    ones = np.cumsum(observed, axis=-1)
    count = np.arange(1, ones.shape[-1] + 1)
    not_begun = _MEDIAN_START / (count + _MEDIAN_START)
    log_weights = np.log(not_begun / (count - 1 + _MEDIAN_START))
    evidence = np.zeros(ones.shape)
    for tilt in _TILTS:
        drift = np.log1p(limit * np.expm1(tilt))
        after = tilt * ones - drift * count
        before = after - (tilt * np.asarray(observed) - drift)
        log_evidence = after + np.logaddexp.accumulate(log_weights - before, axis=-1)
        evidence += np.exp(np.minimum(log_evidence, 500))  # Far past any threshold, and short of overflow.
    return np.asarray(evidence / len(_TILTS) + not_begun >= 1 / alpha)


def start_of_rise(observed: ArrayLike, limit: float) -> int:
    """The index from which the rate is most clearly above `limit`."""
    ones = np.cumsum(np.flip(observed))
    count = np.arange(1, len(ones) + 1)
    ratios = [tilt * ones - np.log1p(limit * np.expm1(tilt)) * count for tilt in _TILTS]
    return len(ones) - 1 - int(np.argmax(np.max(ratios, axis=0)))


class Splits(NamedTuple):
    """For each point `at` which the observations were split, the rates on its two sides, and whether they differ."""

    at: NDArray[np.int64]
    before: Floats
    after: Floats
    differ: NDArray[np.bool_]


def splits(ones: NDArray[np.int64], tolerance: float, alpha: float) -> Splits:
    """`ones` are running totals. Two sides differ if their intervals are more than `tolerance` apart.

    All first sides are on one confidence sequence, which has half of `alpha`. The second sides share the other half.
    """
    count = ones.shape[-1]
    at = np.arange(SPLIT_EVERY, count, SPLIT_EVERY)
    early, late = ones[..., at - 1], ones[..., -1:] - ones[..., at - 1]
    first, second = (early, at, alpha / 4), (late, count - at, alpha / 4 * share_of(np.arange(len(at))))
    gap = np.maximum(lower_bound(*second) - upper_bound(*first), lower_bound(*first) - upper_bound(*second))
    return Splits(at, early / at, late / (count - at), gap > tolerance)
