"""Simulated features and responses of any size."""

import numpy as np

import calcarine


def numbered_images(count):
    """Distinct one-pixel images, for problems whose features are given."""
    return np.arange(count, dtype="<u4").view(np.uint8).reshape(count, 1, 1, 4)[..., :3]


def problem(stimuli, features, units):
    """Features with a 1/i spectrum, as trained layers have, and units that are half signal."""
    random = np.random.default_rng(0)
    latent = random.standard_normal((stimuli, features), np.float32)
    latent /= np.sqrt(np.arange(1, features + 1, dtype=np.float32))
    x = latent @ np.linalg.qr(random.standard_normal((features, features), np.float32))[0]
    y = latent @ random.standard_normal((features, units), np.float32)
    y = y / y.std(0) + random.standard_normal(y.shape, np.float32)
    return x, calcarine.Recording.from_arrays(numbered_images(stimuli), y, ("stimulus", "unit"))
