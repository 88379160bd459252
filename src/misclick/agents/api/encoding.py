"""Resize and encode pictures for a request, losslessly where they fit, and each only once."""

import io
import itertools
import logging
import os
import sys
import threading
from collections import deque
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import numpy as np
from PIL import Image

from misclick.agents.api.png import encode_png
from misclick.agents.backend import Picture
from misclick.agents.parallel import PriorityThreadPool
from misclick.agents.profiles import Profile
from misclick.agents.profiles.resize import Size, compute_qwen_size, count_patches

logger = logging.getLogger(__name__)
_ALLOWED_PNG_CHUNKS = {"dpi", "aspect", "srgb", "gamma", "chromaticity"}
_JPEG_QUALITIES = (95, 85, 70, 50)


@dataclass(frozen=True)
class EncodedImage:
    media_type: str
    data: str
    """In base64."""
    sent: dict[str, Any]

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"

    @cached_property
    def json_url(self) -> msgspec.Raw:
        """`url` as encoded JSON, which spares the encoder a scan of megabytes for characters to escape."""
        return msgspec.Raw(f'"data:{self.media_type};base64,{self.data}"')


class ImageEncoder:
    """Encodes on two threads per core, since a thread often waits for the GIL or for a screenshot's decoding.

    A thread per call would allocate a copy of every buffer, and run slower.
    """

    def __init__(self, profile: Profile, max_bytes: int, min_tokens: int = 0) -> None:
        self._arguments = profile, max_bytes, min_tokens
        self.reset_pool()

    def reset_pool(self) -> None:
        """Replace the thread pool. The previous pool's threads exit when they have finished their work."""
        self._pool = PriorityThreadPool(2 * (os.cpu_count() or 1), "encode")

    def encode_picture(self, picture: Picture, priority: int) -> EncodedImage:
        return self._pool.submit_task(priority, partial(encode_image, picture, *self._arguments)).result()


class ImageAttachment:
    """A picture, encoded by the first call that needs it."""

    def __init__(self, picture: Picture, encoder: ImageEncoder, sequence_number: int) -> None:
        self.sequence_number = sequence_number
        self.is_cached = False
        """Whether a call has asked the server to cache it."""
        self._picture: Picture | None = picture
        self._encoder, self._lock = encoder, threading.Lock()

    def get_encoded_image(self) -> EncodedImage:
        with self._lock:
            if self._picture:
                self._encoded = self._encoder.encode_picture(self._picture, self.sequence_number)
                self._picture = None
            return self._encoded


class AttachmentCache:
    """Shares attachments between calls. The latest whole screenshots are kept for their follow-up calls."""

    def __init__(self, profile: Profile, max_bytes: int, capacity: int, min_tokens: int = 0) -> None:
        self.encoder = ImageEncoder(profile, max_bytes, min_tokens)
        self._in_use: WeakValueDictionary[str, ImageAttachment] = WeakValueDictionary()
        self._recent: deque[ImageAttachment] = deque(maxlen=capacity)
        self._sequence_numbers, self._lock = itertools.count(), threading.Lock()

    def get_or_create(self, picture: Picture) -> ImageAttachment:
        with self._lock:
            if (attachment := self._in_use.get(picture.key)) is None:
                # A picture's key starts with that of its screenshot.
                screenshot_key, is_derived, _ = picture.key.partition("/")
                sequence_number = (
                    parent.sequence_number
                    if (parent := self._in_use.get(screenshot_key))
                    else next(self._sequence_numbers)
                )
                attachment = ImageAttachment(picture, self.encoder, sequence_number)
                self._in_use[picture.key] = attachment
                if not is_derived:
                    self._recent.append(attachment)
            else:
                logger.debug("Image cache hit: %s", picture.key)
            return attachment


def get_padded_size(size: Size, factor: int, min_tokens: int) -> Size:
    """Return `size` if it has `min_tokens` patches of `factor` pixels, or else a larger size that has."""
    if count_patches(size, factor) >= min_tokens:
        return size
    return compute_qwen_size(size, factor, min_tokens * factor**2, sys.maxsize)


def encode_image(picture: Picture, profile: Profile, max_bytes: int, min_tokens: int = 0) -> EncodedImage:
    """Encode as PNG, or as the best JPEG that fits if the PNG exceeds `max_bytes` in base64."""
    import pybase64

    size, max_raw_bytes = profile.seen_size(picture.size), max_bytes * 3 // 4
    sent: dict[str, Any] = {"size": list(size)}
    padded_size = get_padded_size(size, profile.factor, min_tokens)
    data = _read_plain_png(picture, size) if padded_size == size else None
    if data is None or len(data) > max_raw_bytes:
        if picture.render_array and size == picture.size:
            pixels = picture.render_array()
        else:
            pixels = np.asarray(profile.render_resized(picture))
        if padded_size != size:
            # Black padding on the right and at the bottom keeps every pixel's coordinates.
            pixels = np.asarray(Image.fromarray(pixels).crop((0, 0, *padded_size)))
            sent["padded_size"] = list(padded_size)
        data = encode_png(pixels)
        for quality in _JPEG_QUALITIES:
            if len(data) > max_raw_bytes:
                data, sent["jpeg_quality"] = _encode_jpeg(Image.fromarray(pixels), quality), quality
    media_type = "image/jpeg" if "jpeg_quality" in sent else "image/png"
    return EncodedImage(media_type, pybase64.b64encode_as_string(data), sent)


def _read_plain_png(picture: Picture, size: tuple[int, int]) -> bytes | None:
    """Return the file's bytes if it is an RGB PNG of this size without metadata, which needs no encoding."""
    if picture.file is None or size != picture.size:
        return None
    data = picture.file.read_bytes() if isinstance(picture.file, Path) else picture.file
    with Image.open(io.BytesIO(data)) as image:
        is_plain = image.format == "PNG" and image.mode == "RGB" and set(image.info) <= _ALLOWED_PNG_CHUNKS
    # Pillow has not read the chunks that follow the pixels.
    trailer = data[data.rfind(b"IDAT") :]
    is_plain = is_plain and not any(name in trailer for name in (b"tEXt", b"iTXt", b"zTXt", b"eXIf"))
    return data if is_plain else None


def _encode_jpeg(image: Image.Image, quality: int) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, subsampling=0)
    return file.getvalue()
