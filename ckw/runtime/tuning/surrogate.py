"""Guesses which untried configuration is most worth trying, with a Gaussian process over the times so far."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A number for each ordered setting, on a logarithmic scale, and a string for each unordered one.
Features = Mapping[object, float | str]

_NOISE = 0.02
_WEIGHTS = (0.03, 0.15, 0.6, 2.0)
_OPTIMISM = 2.0  # Standard deviations. With less, a search can stay on a plateau.


def _distances(rows: Sequence[Features], known: int) -> NDArray[Any]:
    """For each setting, from every row to each of the first `known`, between 0 and 1."""
    layers = []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
        labels = np.array([codes[value] for value in values])
        numbers = np.array([value if isinstance(value, float) else math.nan for value in values])
        if len(codes) > 1:
            gaps = np.abs(numbers[:, None] - numbers[:known]) / max(2.0, float(np.ptp(np.nan_to_num(numbers))))
            layers.append(np.where(np.isnan(gaps), labels[:, None] != labels[:known], gaps))
    return np.array(layers).reshape(len(layers), len(rows), known)


def _covariance(distances: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    covariance: NDArray[Any] = np.exp(-np.einsum("d,dij->ij", weights, distances))
    return covariance


def _fit(distances: NDArray[Any], scores: NDArray[Any]) -> NDArray[Any]:
    """How much each setting matters, by likelihood, with a pull towards "somewhat" while there is little to go on."""

    def surprise(weights: NDArray[Any]) -> float:
        covariance = _covariance(distances, weights) + _NOISE * np.eye(len(scores))
        misfit = scores @ np.linalg.solve(covariance, scores) + 1e-9
        prior = 0.5 * np.sum(np.log(weights / _WEIGHTS[2]) ** 2)
        return float(len(scores) * np.log(misfit) + np.linalg.slogdet(covariance)[1] + prior)

    weights = np.full(len(distances), _WEIGHTS[2])
    for setting in [*range(len(weights))] * 2:
        weights = min((np.where(np.arange(len(weights)) == setting, each, weights) for each in _WEIGHTS), key=surprise)
    return weights


def by_promise(tried: Sequence[Features], seconds: Sequence[float], untried: Sequence[Features]) -> Iterator[int]:
    """Indices into `untried`, the most promising first. A failure has infinite seconds."""
    speeds = min(seconds) / np.array(seconds) if min(seconds) < math.inf else np.zeros(len(seconds))
    scores = (speeds - speeds.mean()) / (speeds.std() or 1.0)
    distances, known = _distances([*tried, *untried], len(tried)), len(tried)
    covariance = _covariance(distances, _fit(distances[:, :known], scores))
    inverse, across = np.linalg.inv(covariance[:known] + _NOISE * np.eye(known)), covariance[known:]
    projected = np.einsum("ij,jk->ik", across, inverse)  # Not BLAS, whose threads would spin through the next timing.
    doubt = np.sqrt(np.maximum(1 - np.einsum("ij,ij->i", projected, across), 0))
    promise = np.einsum("ij,j->i", projected, scores) + _OPTIMISM * doubt
    return map(int, np.argsort(-promise, kind="stable"))
