"""Simulated recordings of a layer, with the size and the noise of a real dataset."""

from dataclasses import replace

import numpy as np
from scipy.optimize import brentq
from scipy.stats import rankdata

from calcarine import Recording

VOXELS_BEHIND_AN_RDM = 200
NOISE_RANGE = (1e-3, 30.0)


def has_known_noise(recording: Recording) -> bool:
    if recording.responses is not None:
        return recording.responses.shape[1] > 1
    return recording.subjects is not None and len(set(recording.subjects)) > 1


def _readouts(embedding: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    """(stimulus, unit): random linear mixtures of the layer's features, each with a variance of 1."""
    signal = embedding @ random.randn(embedding.shape[1], count)
    return signal / signal.std(0)


class ResponseStandIn:
    """Each real unit lends its signal variance, its noise variance and its missing repeats."""

    def __init__(self, recording: Recording, embedding: np.ndarray) -> None:
        assert recording.responses is not None
        self.recording, self.embedding = recording, embedding
        trials = np.ma.masked_invalid(recording.responses)
        self.missing = np.ma.getmaskarray(trials)
        noise = trials.var(1, ddof=1).mean(0)
        signal = trials.mean(1).var(0) - noise * (1 / np.ma.masked_equal(trials.count(1), 0)).mean(0)
        self.level = trials.mean((0, 1)).filled(0)
        self.noise, self.signal = np.sqrt(noise.filled(0)), np.sqrt(signal.filled(0).clip(0))

    def draw(self, random: np.random.RandomState) -> Recording:
        signal = self.level + self.signal * _readouts(self.embedding, len(self.signal), random)
        responses = signal[:, None] + self.noise * random.standard_normal(self.missing.shape)
        return replace(self.recording, responses=np.where(self.missing, np.nan, responses))


class RdmStandIn:
    """Each subject's RDM comes from voxels noisy enough that subjects agree as well as the real ones do."""

    def __init__(self, recording: Recording, embedding: np.ndarray) -> None:
        assert recording.rdms is not None and recording.subjects is not None
        self.recording, self.embedding = recording, embedding
        self.subjects = np.unique(recording.subjects)
        real = _agreement(np.array([np.nanmean(recording.rdms[recording.subjects == at], 0) for at in self.subjects]))

        def gap(noise: float) -> float:
            return _agreement(self._rdms(noise, np.random.RandomState(0))) - real

        least, most = NOISE_RANGE
        self.noise = least if gap(least) < 0 else most if gap(most) > 0 else brentq(gap, least, most, rtol=0.01)

    def _rdms(self, noise: float, random: np.random.RandomState) -> np.ndarray:
        voxels = (_readouts(self.embedding, VOXELS_BEHIND_AN_RDM, random) for _ in self.subjects)
        return np.array([1 - np.corrcoef(signal + noise * random.standard_normal(signal.shape)) for signal in voxels])

    def draw(self, random: np.random.RandomState) -> Recording:
        return replace(self.recording, rdms=self._rdms(self.noise, random), subjects=self.subjects, regions=None)


def _agreement(rdms: np.ndarray) -> float:
    """The mean Spearman correlation between two subjects."""
    pairs = rdms[:, *np.triu_indices(rdms.shape[1], 1)]
    correlations = np.corrcoef(rankdata(pairs[:, np.isfinite(pairs).all(0)], axis=1))
    return float(correlations[np.triu_indices(len(rdms), 1)].mean())


def stand_in(recording: Recording, embedding: np.ndarray) -> ResponseStandIn | RdmStandIn:
    return RdmStandIn(recording, embedding) if recording.responses is None else ResponseStandIn(recording, embedding)
