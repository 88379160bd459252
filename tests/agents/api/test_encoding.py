import base64
import io
from collections import Counter

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from support.api import FAST_RETRY_OPTIONS
from support.mock_backend import write_items
from support.vendors import run_mock_server

import misclick
from misclick.agents.api import encoding
from misclick.agents.api.png import encode_png
from misclick.agents.screenshots import Screenshot

PLAIN_PROFILE = misclick.profile("uground", resize="none")
NOISE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8))


def save_image(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def encode_file(data, max_bytes=10**7):
    encoded = encoding.encode_image(Screenshot.from_source(data).to_picture(), PLAIN_PROFILE, max_bytes)
    return encoded, base64.b64decode(encoded.data)


def make_png_with_text():
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Author", "private")
    return save_image(NOISE_IMAGE, pnginfo=png_info)


def make_rotated_png():
    exif = Image.Exif()
    exif[0x0112] = 6
    return save_image(NOISE_IMAGE, exif=exif)


def test_plain_png_is_sent_unchanged():
    assert encode_file(data := save_image(NOISE_IMAGE, compress_level=0))[1] == data


@pytest.mark.parametrize(
    "data",
    [
        make_png_with_text(),
        make_rotated_png(),
        save_image(NOISE_IMAGE.convert("RGBA")),
        save_image(NOISE_IMAGE.convert("P")),
        save_image(NOISE_IMAGE, "JPEG"),
    ],
    ids=["text", "turned", "alpha", "palette", "jpeg"],
)
def test_other_files_are_reencoded_upright_without_metadata(data):
    image = Image.open(io.BytesIO(encode_file(data)[1]))
    assert image.tobytes() == Screenshot.from_source(data).load_image().tobytes()
    assert (image.format, image.mode, image.info) == ("PNG", "RGB", {})


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (700, 375), (512, 512), (140_000, 3)])
def test_png_encoder_is_lossless_across_strips(size):
    pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    data = encode_png(pixels)
    Image.open(io.BytesIO(data)).verify()
    np.testing.assert_array_equal(Image.open(io.BytesIO(data)), pixels)


def test_oversized_image_falls_back_to_jpeg_and_records_quality():
    encoded, data = encode_file(save_image(NOISE_IMAGE), max_bytes=12_000)
    assert len(encoded.data) <= 12_000
    assert (Image.open(io.BytesIO(data)).format, encoded.media_type) == ("JPEG", "image/jpeg")
    assert encoded.sent["jpeg_quality"] >= 50


def test_each_image_is_encoded_once_per_capture(tmp_path, monkeypatch):
    counts, encode = Counter(), encoding.encode_image

    def count_and_encode(picture, *arguments):
        counts.update([picture.key])
        return encode(picture, *arguments)

    monkeypatch.setattr(encoding, "encode_image", count_and_encode)
    items = write_items(tmp_path / "items", 3, per_screen=2)
    with run_mock_server("generic", faults=["server_error"] * 2) as server:
        options = {"base_url": server.url, "profile": PLAIN_PROFILE, **FAST_RETRY_OPTIONS}
        misclick.capture("compatible:mock-model", items, tmp_path / "run", **options)
    assert len(server.billed) == 6 * 16
    assert set(counts.values()) == {1}
