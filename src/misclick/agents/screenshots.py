"""A screenshot and the pictures made from it: perturbed copies, and crops around a click."""

import hashlib
import io
import threading
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from misclick.agents.backend import Picture
from misclick.records.schema import Point
from misclick.utils.arrays import Pixels
from misclick.utils.images import convert_to_rgb, is_intact_png, open_screenshot, read_screenshot_size

Crop = tuple[int, int, int, int]
IMAGE_READ_ERRORS = (OSError, ValueError)
"""The errors for a file that is missing, corrupt or too large."""
UNREADABLE_SCREENSHOT = "the screenshot cannot be used"
"""The prefix of such a call's error. Stored runs contain it."""
_JPEG_QUALITY = 50


class Screenshot:
    """A screenshot that is decoded on first use, and only once."""

    def __init__(self, key: str, size: tuple[int, int], source: Image.Image | bytes | Path) -> None:
        self.key, self.size, self.source = key, size, source
        self._image: Image.Image | None = None
        self._has_passed_check = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Serialize with the file's bytes, for another machine. A missing file gives empty bytes."""
        source = self.source
        if isinstance(source, Path):
            source = source.read_bytes() if source.is_file() else b""
        return Screenshot, (self.key, self.size, source)

    @staticmethod
    def from_source(source: Image.Image | bytes | str | Path) -> "Screenshot":
        """Create one from an image, a file's bytes or a path. The key is the SHA-256 of the file or pixels."""
        if isinstance(source, Image.Image):
            image = convert_to_rgb(source)
            key = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()
            return Screenshot(key, image.size, image)
        if not isinstance(source, bytes | str | PathLike):
            raise TypeError(f"it must be a PIL image, a file's bytes or a path, got {type(source).__name__}")
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        key = hashlib.sha256(data).hexdigest()
        return Screenshot(key, read_screenshot_size(io.BytesIO(data)), data)

    def load_image(self) -> Image.Image:
        with self._lock:
            if self._image is None:
                source = self.source
                image = source if isinstance(source, Image.Image) else open_screenshot(_to_file(source))
                if image.size != self.size:
                    raise ValueError(f"its header says {self.size}, and its pixels are {image.size}")
                self._image = image
            return self._image

    def validate_file(self) -> None:
        """Raise if the file is corrupt, without decoding it where possible. Success is cached."""
        if self._has_passed_check:
            return
        source = self.source
        if self._image or isinstance(source, Image.Image) or not is_intact_png(_to_file(source), self.size):
            self.load_image()
        self._has_passed_check = True

    def to_picture(self) -> Picture:
        file = None if isinstance(self.source, Image.Image) else self.source
        return Picture(self.key, self.size, self.load_image, file)

    def create_perturbation(self, index: int) -> Picture:
        name = _PERTURBATION_NAMES[index]
        key = f"{self.key}/{name}"
        if name not in _ARRAY_PERTURBATIONS:
            return Picture(key, self.size, partial(_compress_jpeg, self))
        render_array = partial(_ARRAY_PERTURBATIONS[name], self)
        return Picture(key, self.size, lambda: Image.fromarray(render_array()), render_array=render_array)

    def create_crop(self, crop: Crop) -> Picture:
        size = crop[2] - crop[0], crop[3] - crop[1]
        return Picture(f"{self.key}/{','.join(map(str, crop))}", size, lambda: self.load_image().crop(crop))


def format_image_error(error: Exception) -> str:
    """Return why a screenshot cannot be read, without its path."""
    return f"{UNREADABLE_SCREENSHOT}: {getattr(error, 'strerror', None) or getattr(error, 'problem', error)}"


def _to_file(source: bytes | Path) -> io.BytesIO | Path:
    return io.BytesIO(source) if isinstance(source, bytes) else source


def compute_zoom_crop(size: tuple[int, int], click: Point, index: int = 0) -> Crop:
    """Return a crop around `click`, shifted onto the screen, with 1 / (`index` + 2) of each side."""
    width, height = (max(1, side // (index + 2)) for side in size)
    left = round(min(max(click[0] - width / 2, 0), size[0] - width))
    top = round(min(max(click[1] - height / 2, 0), size[1] - height))
    return left, top, left + width, top + height


def _increase_saturation(screenshot: Screenshot) -> Pixels:
    from misclick.agents.perturbations import increase_saturation

    return increase_saturation(np.asarray(screenshot.load_image()))


def _add_noise(screenshot: Screenshot) -> Pixels:
    """Add Gaussian noise, seeded by the screenshot so that all of its items get the same picture."""
    from misclick.agents.perturbations import add_gaussian_noise

    seed = int.from_bytes(hashlib.sha256(screenshot.key.encode()).digest())
    return add_gaussian_noise(np.asarray(screenshot.load_image()), seed)


def _compress_jpeg(screenshot: Screenshot) -> Image.Image:
    file = io.BytesIO()
    screenshot.load_image().save(file, "JPEG", quality=_JPEG_QUALITY)
    return open_screenshot(file)


_PERTURBATION_NAMES = ("saturated", "noisy", "jpeg")
_ARRAY_PERTURBATIONS = {"saturated": _increase_saturation, "noisy": _add_noise}
