"""A small simulated recording, and ways to save it."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import yaml
from PIL import Image

import calcarine

N, REPEATS, UNITS = 12, 3, 4
IDS = [f"im{number}" for number in range(1, N + 1)]
UNIT_IDS = [f"u{number}" for number in range(1, UNITS + 1)]
DIMS = ["stimulus", "repeat", "unit"]
SPIKES = np.random.RandomState(0).randn(N, REPEATS, UNITS).round(4)
SHUFFLE = np.random.RandomState(1).permutation(N)


def save_images(names=IDS, folder="stimuli"):
    """Returns the pixels, which differ between images."""
    pixels = np.random.RandomState(2).randint(0, 256, (len(names), 4, 4, 3), dtype=np.uint8)
    for name, image in zip(names, pixels, strict=True):
        path = Path(folder, f"{name}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return pixels


def register(**sections):
    Path("registry.yaml").write_text(yaml.safe_dump(sections))


def load(**keys):
    register(datasets={"mine": {"use": "files", "images": "stimuli", **keys}})
    return calcarine.load_dataset("mine")


def long_table(spikes=SPIKES, ids=IDS, units=UNIT_IDS):
    keys = pd.MultiIndex.from_product([ids, range(spikes.shape[1]), units], names=DIMS)
    return pd.DataFrame({"response": spikes.ravel()}, keys).reset_index().sample(frac=1, random_state=0)


def save_v73(path, **variables):
    """As MATLAB's `save -v7.3` does: axes reversed, text as UTF-16, and cells as references."""

    def put(group, name, value):
        if isinstance(value, dict):
            item, kind = group.create_group(name), "struct"
            for field, inner in value.items():
                put(item, field, inner)
        elif isinstance(value, str):
            item, kind = (
                group.create_dataset(name, data=np.frombuffer(value.encode("utf-16-le"), "<u2")[:, None]),
                "char",
            )
        elif isinstance(value, list):
            store = group.file.require_group("#refs#")
            cells = [[put(store, f"{name}{index}", text).ref] for index, text in enumerate(value)]
            item, kind = group.create_dataset(name, data=cells, dtype=h5py.ref_dtype), "cell"
        else:
            item, kind = group.create_dataset(name, data=np.atleast_2d(value).T), "double"
        item.attrs["MATLAB_class"] = np.bytes_(kind)
        return item

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            put(file, name, value)
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
