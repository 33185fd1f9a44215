"""Select, on a row sample, the crosses of categorical features that get a target encoding."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dask_ensembles.boosting.target_encoding.ordered_means import (
    N_ORDERING_BUCKETS,
    TOTAL_FIRST_TARGET,
    TOTAL_WEIGHT,
    add_to_totals,
    compute_prefix_means,
)
from dask_ensembles.features.target_encoding import hash_categories

MAX_CROSSED_FEATURES = 12
MAX_CROSSES = 16
MIN_SQUARED_T_STATISTIC = 6.0
MIN_EXPLAINED_FRACTION = 2e-4  # of the residual variance


@dataclass(frozen=True)
class EncodingSample:
    """A sample of the training rows: their categorical bins, ordering buckets and target terms."""

    packed_bins: np.ndarray
    layout: np.ndarray
    buckets: np.ndarray
    terms: np.ndarray
    priors: np.ndarray  # the mean of each target

    def compute_ordered_means(self, sources: Sequence[int]) -> np.ndarray:
        """Return each row's ordered mean of the first target, keyed by the cross of the features `sources`."""
        key_indices, keys = pd.factorize(hash_categories(self.packed_bins, self.layout, sources))
        totals = np.zeros((len(keys), N_ORDERING_BUCKETS, TOTAL_FIRST_TARGET + 1), np.int64)
        add_to_totals(key_indices, self.buckets, self.terms[:, : TOTAL_FIRST_TARGET + 1], totals)
        return np.asarray(compute_prefix_means(totals, self.priors[:1])[0, key_indices, self.buckets], np.float64)


def select_feature_crosses(sample: EncodingSample, features: Sequence[int]) -> list[tuple[int, ...]]:
    """Return the pairs that explain more of the target than their features do, and the triples that add to those."""
    regression = _ForwardRegression(sample)
    for feature in features:
        regression.add_candidate((feature,))
    features = sorted(features, key=lambda i: -regression.compute_explained_fraction((i,)))[:MAX_CROSSED_FEATURES]
    regression.candidates = {(i,): regression.candidates[i,] for i in features}
    for feature in features:
        regression.select_candidate((feature,))
    for pair in itertools.combinations(sorted(features), 2):
        regression.add_candidate(pair)
    crosses: list[tuple[int, ...]] = []
    min_fraction = max(MIN_SQUARED_T_STATISTIC / len(sample.buckets), MIN_EXPLAINED_FRACTION)
    while regression.candidates and len(crosses) < MAX_CROSSES:
        fractions = {sources: regression.compute_explained_fraction(sources) for sources in regression.candidates}
        if fractions[best := max(fractions, key=fractions.__getitem__)] < min_fraction:
            break
        regression.select_candidate(best)
        crosses.append(best)
        for triple in [tuple(sorted({*best, i})) for i in features if i not in best and len(best) == 2]:
            if triple not in regression.candidates and triple not in crosses and len(crosses) <= 3:
                regression.add_candidate(triple)
    return crosses


class _ForwardRegression:
    """Weighted least squares of the target on ordered means, with forward selection by Gram-Schmidt."""

    def __init__(self, sample: EncodingSample) -> None:
        self._sample, self._sqrt_weights = sample, np.sqrt(sample.terms[:, TOTAL_WEIGHT])
        self._basis: list[np.ndarray] = []
        self._residuals = sample.terms[:, TOTAL_FIRST_TARGET] / self._sqrt_weights
        self.candidates: dict[tuple[int, ...], np.ndarray] = {(): self._sqrt_weights.copy()}
        self.select_candidate(())  # the intercept

    def add_candidate(self, sources: tuple[int, ...]) -> None:
        """Add the ordered means of `sources`, orthogonalized against the selected regressors."""
        regressor = self._sqrt_weights * self._sample.compute_ordered_means(sources)
        for unit in self._basis:
            regressor -= _compute_dot(unit, regressor) * unit
        self.candidates[sources] = regressor

    def compute_explained_fraction(self, sources: tuple[int, ...]) -> float:
        """Return the candidate's squared correlation with the residuals, or 0 if the correlation is negative."""
        regressor = self.candidates[sources]
        denominator = _compute_dot(regressor, regressor) * _compute_dot(self._residuals, self._residuals)
        return max(_compute_dot(regressor, self._residuals), 0) ** 2 / denominator if denominator > 1e-6 else 0.0

    def select_candidate(self, sources: tuple[int, ...]) -> None:
        """Move a candidate to the basis, and project it out of the residuals and the other candidates."""
        regressor = self.candidates.pop(sources)
        if (squared_norm := _compute_dot(regressor, regressor)) > 1e-6:
            self._basis.append(unit := regressor / squared_norm**0.5)
            for vector in (self._residuals, *self.candidates.values()):
                vector[:] -= _compute_dot(unit, vector) * unit


def _compute_dot(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.einsum("i,i", first, second))  # BLAS would group the terms by its thread count
