"""Crops of the real photographs that come with scikit-image."""

import numpy as np
from PIL import Image
from skimage import data

CALIBRATION_PHOTOS = ("astronaut", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry", "camera")
IMAGENET = ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))


def crops(photos, count, tensor, mean, std, seed=0):
    """Seeded square crops of the named photographs in turn, with the shape and type of an input `tensor`."""
    generator = np.random.default_rng(seed)
    images = [Image.fromarray(getattr(data, name)()).convert("RGB") for name in photos]
    channels_first = tensor.shape[1] == 3
    height, width = tensor.shape[2:] if channels_first else tensor.shape[1:3]
    for number in range(count):
        image = images[number % len(images)]
        side = int(min(image.size) * generator.uniform(0.6, 1))
        left, top = (int(generator.integers(0, size - side + 1)) for size in image.size)
        crop = image.resize((width, height), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        array = (np.asarray(crop) - np.array(mean, float)) / np.array(std)
        yield np.ascontiguousarray(array.transpose(2, 0, 1) if channels_first else array, tensor.dtype)[None]
