import hashlib

import numpy as np
from PIL import Image, ImageEnhance

from misclick.agents.screenshots import Screenshot


def test_noisy_perturbation_has_fixed_pixels_across_chunks():
    pixels = (np.arange(703 * 1001 * 3) % 256).astype(np.uint8).reshape(703, 1001, 3)
    noisy = Screenshot.from_source(Image.fromarray(pixels)).create_perturbation(1).render()
    assert hashlib.sha256(noisy.tobytes()).hexdigest()[:16] == "5a4273e86cb2e86a"


def test_saturation_equals_pillow():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (601, 599, 3), np.uint8))
    picture = Screenshot.from_source(image).create_perturbation(0)
    expected = np.asarray(ImageEnhance.Color(image).enhance(1.3))
    assert np.array_equal(picture.render_array(), expected) and np.array_equal(picture.render(), expected)
