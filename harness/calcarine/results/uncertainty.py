"""Intervals and paired differences, from the resamples that each cell stores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

LEVEL = 0.95


@dataclass(frozen=True)
class Estimate:
    """A value for each subject, and how it moves when the stimuli are resampled.

    draws: (draw, subject) deviations, from weights that are the same for every model on the dataset.
    excess: likewise. Noise that belongs to a pair of stimuli shows in `draws` once for each of the two;
        the variance of `excess` is the part that was counted twice.
    dof: the degrees of freedom of the variance over draws.
    """

    values: np.ndarray
    draws: np.ndarray
    excess: np.ndarray
    dof: float

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    def plus(self, other: "Estimate", weight: float) -> "Estimate":
        pairs = zip((self.values, self.draws, self.excess), (other.values, other.draws, other.excess), strict=True)
        values, draws, excess = (own + weight * theirs for own, theirs in pairs)
        return Estimate(values, draws, excess, self.dof)

    def margin(self) -> float:
        """Half the width of the mean's 95% interval."""
        error, dof = paired_errors([self, self.plus(self, -1)])
        return float(error[0, 1] * critical_value(dof[0, 1]))

    def to_variables(self) -> dict[str, Any]:
        dims = ("draw", "subject")
        return {
            "subject_raw": ("subject", self.values),
            "raw_draws": (dims, self.draws, {"dof": self.dof}),
            "raw_excess": (dims, self.excess),
        }

    @classmethod
    def from_result(cls, result: xr.Dataset) -> "Estimate":
        values, draws, excess = (result[name].values for name in ("subject_raw", "raw_draws", "raw_excess"))
        return cls(values, draws, excess, float(result["raw_draws"].attrs["dof"]))

    def to_json(self) -> dict[str, Any]:
        def short(array: np.ndarray) -> list[float]:
            return [float(f"{value:.6g}") for value in array.ravel()] if array.any() else []

        return {"values": self.values.tolist(), "draws": short(self.draws), "excess": short(self.excess)} | {
            "count": len(self.draws),
            "dof": self.dof,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Estimate":
        shape = (stored["count"], len(stored["values"]))
        draws, excess = (np.reshape(stored[at], shape) if stored[at] else np.zeros(shape) for at in ("draws", "excess"))
        return cls(np.array(stored["values"]), draws, excess, stored["dof"])


def critical_value(dof: Any) -> Any:
    return special.stdtrit(dof, (1 + LEVEL) / 2)


def paired_errors(estimates: Sequence[Estimate]) -> tuple[np.ndarray, np.ndarray]:
    """The standard error of the difference in mean for each pair of estimates, and its degrees of freedom.

    Subjects differ by measurement noise too, which resampling stimuli has counted already. Only the variance
    between subjects beyond that is added, so that nothing is counted twice.
    """
    values, draws, excess = (
        np.array([getattr(at, name) for at in estimates]) for name in ("values", "draws", "excess")
    )
    n_draws, n_subjects = draws.shape[1:]

    def over_stimuli(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        counted_twice = _squared_distances(second)
        return np.maximum(_squared_distances(first) - counted_twice, counted_twice) / n_draws

    def about_mean(array: np.ndarray) -> np.ndarray:
        return array - array.mean(-1, keepdims=True)

    variance = over_stimuli(draws.mean(2), excess.mean(2))
    # A difference of two variances is as unsure as the larger one.
    unsureness = (variance + _squared_distances(excess.mean(2)) / n_draws) ** 2 / estimates[0].dof
    if n_subjects > 1:
        scale = n_subjects * (n_subjects - 1)
        between = _squared_distances(about_mean(values)) / scale
        beyond_noise = np.maximum(between - over_stimuli(about_mean(draws), about_mean(excess)) / scale, 0)
        variance = variance + beyond_noise
        unsureness += np.where(beyond_noise > 0, between**2, 0) / (n_subjects - 1)
    # Satterthwaite's approximation for a sum of variances.
    dof = np.divide(variance**2, unsureness, out=np.full_like(variance, estimates[0].dof), where=unsureness > 0)
    return np.sqrt(variance), np.maximum(dof, 1)


def _squared_distances(rows: np.ndarray) -> np.ndarray:
    flat = rows.reshape(len(rows), -1)
    products = flat @ flat.T
    return np.maximum(products.diagonal() + products.diagonal()[:, None] - 2 * products, 0)
