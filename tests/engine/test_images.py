"""One picture gives one answer, however it is spelled or stored."""

import base64
from urllib.parse import quote

import numpy as np
from PIL import ExifTags, Image

from limpet.engine.media.images import decode_image

from .pictures import file_of, noise, user


async def test_every_spelling_of_a_file_is_one_cache_entry(engine):
    data = file_of(noise(1))
    data += b"\0" * ((1 - len(data)) % 3)
    plain = base64.b64encode(data).decode()
    assert {"+", "/", "="} <= set(plain)
    wrapped = base64.encodebytes(data).decode()
    payloads = [
        plain.rstrip("="),
        " " + plain,
        wrapped,
        wrapped.replace("\n", "\r\n"),
        base64.urlsafe_b64encode(data).decode(),
        quote(plain, safe=""),
    ]
    headers = ["DATA:IMAGE/PNG;BASE64", "data:image/jpg;charset=utf-8;base64", "data:;base64"]
    urls = [f"data:image/png;base64,{payload}" for payload in payloads]
    urls += [f"{header},{plain}" for header in headers]
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    parts += [{"type": "image_url", "image_url": urls[0]}, {"image_url": urls[0], "uuid": "a"}]

    expected = await engine.say(user(data))
    assert [await engine.say(user(part)) for part in parts] == [expected] * len(parts)
    assert await engine.metric("mm_cache_hits_total") == len(parts)


async def test_odd_shapes_are_served(start):
    for tiling in (False, True):
        engine = await start(mm_processor_kwargs={"do_image_splitting": tiling})
        for size in [(1, 1), (3000, 1), (1, 3000)]:
            assert await engine.say(user(noise(1, size)))


def test_lossless_formats_decode_alike():
    for kind in ["PNG", "BMP", "TIFF", "WEBP"]:
        assert decode_image(file_of(noise(1), kind, lossless=True)).tobytes() == noise(1).tobytes()


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    on_its_side = noise(1).transpose(Image.Transpose.ROTATE_90)
    assert decode_image(file_of(on_its_side, exif=exif)).tobytes() == noise(1).tobytes()


def test_transparency_lies_on_white():
    files = [file_of(Image.new(mode, (2, 2))) for mode in ("RGBA", "LA")]
    files += [file_of(Image.new("P", (2, 2)), kind, transparency=0) for kind in ("PNG", "GIF")]
    assert [decode_image(file).getpixel((0, 0)) for file in files] == [(255, 255, 255)] * 4


def test_sixteen_bits_are_scaled_and_not_clipped():
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    decoded = decode_image(file_of(Image.fromarray(levels * 257)))
    assert decoded.getchannel("R").tobytes() == bytes(range(256))
