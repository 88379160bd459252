"""Decodes screenshots of any supported format and mode to 8-bit RGB."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from misclick.errors import InputError

MAX_PIXELS = 80_000_000
"""Larger than two 8K screens side by side."""
# Other formats' plugins are rarely needed, and one of them starts another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, IndexError, KeyError, struct.error)


def open_screenshot(source: Path | IO[bytes]) -> Image.Image:
    """Decode to RGB and apply the EXIF orientation. Raises `InputError` for a missing, corrupt or oversized file."""
    with _open_image(source) as image:
        ImageOps.exif_transpose(image, in_place=True)
        # `convert` would copy every pixel of an RGB image.
        image.load()
        return image if image.mode == "RGB" and not image.has_transparency_data else convert_to_rgb(image)


def is_intact_png(source: Path | IO[bytes], size: tuple[int, int]) -> bool:
    """Return whether `source` is a PNG of `size` with valid checksums, without decoding its pixels."""
    try:
        with _open_image(source) as image:
            image.verify()
            return image.format == "PNG" and image.size == size
    except InputError:
        return False


def read_screenshot_size(source: Path | IO[bytes]) -> tuple[int, int]:
    """Return the size of the image that `open_screenshot` would return, from the header alone."""
    with _open_image(source) as image:
        # The PNG plugin's own getexif would decode every pixel. The TIFF plugin has turned its size already.
        is_rotated = image.format != "TIFF" and Image.Image.getexif(image).get(
            ExifTags.Base.Orientation
        ) in range(5, 9)
        return (image.height, image.width) if is_rotated else image.size


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert to 8-bit RGB, compositing transparency on white."""
    if image.mode.startswith("I;16") or image.mode == "I":
        image = _convert_to_8_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(layer, mask=layer)
    return background


def _convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale 16-bit greyscale. Pillow's conversion clips at 255, which makes nearly every pixel white."""
    lookup_table = [round(value / 257) for value in range(2**16)]
    if isinstance(transparent_value := image.info.get("transparency"), int):
        lookup_table[transparent_value] = 255
    converted = image.convert("I").point(lookup_table, "L")
    converted.info.pop("transparency", None)
    return converted


@contextmanager
def _open_image(source: Path | IO[bytes]) -> Iterator[Image.Image]:
    file = source if isinstance(source, Path) else None
    size_error = InputError(
        f"the screenshot has more than {MAX_PIXELS:,} pixels", "Crop or shrink it.", file=file
    )
    try:
        with Image.open(source, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise size_error from None
    except FileNotFoundError:
        raise InputError("there is no such screenshot", "Check the path.", file=file) from None
    except UnidentifiedImageError:
        raise InputError(
            "this is not an image of a known format", "Save it as PNG or JPEG.", file=file
        ) from None
    except _DECODING_ERRORS as error:
        raise InputError(f"the screenshot cannot be read ({error})", "Save it again.", file=file) from None
