"""Bring an image in any mode to what a screen would show: 8-bit RGB."""

import numpy as np
from PIL import Image, ImageOps

SCREEN_GREY = (128, 128, 128)


def to_rgb(image: Image.Image) -> Image.Image:
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # cameras append a preview to an MPO
        raise ValueError("it holds several frames; save one image to a file")
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        return from_array(np.asarray(image))
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255.
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("its values do not fit in 16 bits")
        return from_array(values.astype(np.uint16))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, SCREEN_GREY), image.convert("RGBA"))
    return image.convert("RGB")


def from_array(array: np.ndarray) -> Image.Image:
    """An image from (height, width[, channel]) values: 8-bit, 16-bit, or floats from 0 to 1 or to 255."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in (3, 4)):
        raise ValueError(f"its shape is {array.shape}, not (height, width) or (height, width, 3)")
    if array.dtype != np.uint8:
        is_fraction = array.dtype.kind in "bf" and array.max() <= 1
        values = array * (255.0 if is_fraction else 1 / 257 if array.dtype == np.uint16 else 1.0)
        if not ((values > -0.5) & (values < 255.5)).all():
            raise ValueError(f"its values run from {array.min()} to {array.max()}, not 0 to 1 or 0 to 255")
        array = values.round().astype(np.uint8)
    return to_rgb(Image.fromarray(array))
