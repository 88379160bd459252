"""A PNG encoder for RGB images, on ISA-L's deflate, which is several times faster than Pillow's fastest level."""

import struct

import numpy as np

from misclick.utils.arrays import Pixels

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_BIT_DEPTH, _COLOR_TYPE_RGB, _FILTER_UP = 8, 2, 2


def encode_png(pixels: Pixels) -> bytes:
    """Return height × width × RGB `pixels` as a PNG file without metadata."""
    from isal import isal_zlib

    height, width, _ = pixels.shape
    # One operation on the whole image is faster than one per strip: after each, the thread waits for the GIL.
    rows = pixels.reshape(height, 3 * width)
    scanlines = np.empty((height, 1 + 3 * width), np.uint8)
    scanlines[:, 0], scanlines[0, 1:] = _FILTER_UP, rows[0]
    np.subtract(rows[1:], rows[:-1], out=scanlines[1:, 1:])
    header = struct.pack(">IIBB3x", width, height, _BIT_DEPTH, _COLOR_TYPE_RGB)
    parts = [_SIGNATURE]
    for name, data in ((b"IHDR", header), (b"IDAT", isal_zlib.compress(scanlines.data, 1)), (b"IEND", b"")):
        checksum = isal_zlib.crc32(data, isal_zlib.crc32(name))
        parts += struct.pack(">I", len(data)), name, data, struct.pack(">I", checksum)
    return b"".join(parts)
