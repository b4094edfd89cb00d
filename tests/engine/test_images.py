"""One picture gives one answer, however it is spelled or stored."""

import base64
import struct
import zlib
from urllib.parse import quote

import numpy as np
import openai
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageOps

from limpet.engine.errors import RequestError

from .pictures import file_of, noise, user
from .prompt_maker import making
from .tiny_model import FAMILIES

pillow_heif.register_heif_opener()  # for writing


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


def png(levels, colour_type, depth=16, key=()):
    """Pillow cannot write most of these."""

    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + zlib.crc32(name + body).to_bytes(4)

    height, width = levels.shape[:2]
    if depth == 4:
        rows = (levels[:, ::2] << 4 | levels[:, 1::2]).astype("u1")
    else:
        rows = levels.astype(">u2")
    return b"".join(
        [
            b"\x89PNG\r\n\x1a\n",
            chunk(b"IHDR", struct.pack(">IIBBxxx", width, height, depth, colour_type)),
            chunk(b"tRNS", np.array(key, ">u2").tobytes()) if len(key) else b"",
            chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))),
            chunk(b"IEND", b""),
        ]
    )


def tiff(levels, dtype, photometric=1):
    """An uncompressed file in the byte order and sample format of `dtype`."""
    levels, order = levels.astype(dtype), dtype[0]
    tags = {256: levels.shape[1], 257: levels.shape[0], 258: 8 * levels.itemsize, 259: 1}
    tags |= {262: photometric, 273: 8, 277: levels[0, 0].size, 279: levels.nbytes}
    tags |= {339: " uif".index(levels.dtype.kind)}
    entries = (struct.pack(f"{order}HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + levels.nbytes)
    count = struct.pack(f"{order}H", len(tags))
    return header + levels.tobytes() + count + b"".join(entries) + bytes(4)


def picture(levels):
    return Image.fromarray(levels.astype(np.uint8))


def on_white(levels, is_clear):
    levels = levels.copy()
    levels[is_clear] = 255
    return picture(levels)


COLOUR = np.asarray(noise(1)).astype(np.int64)
GREY = COLOUR[..., 0]
IS_CLEAR = COLOUR[..., 1] < 100
ALPHA = np.where(IS_CLEAR, 0, 255)


def formats():
    for kind in ["PNG", "BMP", "TIFF", "WEBP"]:
        yield kind, file_of(noise(1), kind, lossless=True), noise(1)
    yield "LZW TIFF", file_of(noise(1), "TIFF", compression="tiff_lzw"), noise(1)
    yield "CMYK TIFF", file_of(noise(1).convert("CMYK"), "TIFF"), noise(1)
    yield "one bit", file_of(Image.fromarray(IS_CLEAR), "TIFF"), picture(255 - ALPHA)
    yield "PPM", file_of(noise(1), "PPM"), noise(1)
    yield "JPEG 2000", file_of(noise(1), "JPEG2000"), noise(1)
    for kind in ["GIF", "PNG", "WEBP"]:
        frames = {"save_all": True, "append_images": [picture(255 - GREY)], "lossless": True}
        yield f"first frame of {kind}", file_of(picture(GREY), kind, **frames), picture(GREY)


def orientations():
    for kind in ["PNG", "WEBP", "TIFF"]:
        for orientation in range(1, 9):
            stored = noise(1)
            stored.getexif()[ExifTags.Base.Orientation] = orientation
            file = file_of(stored, kind, exif=stored.getexif(), lossless=True)
            yield f"{kind} orientation {orientation}", file, ImageOps.exif_transpose(stored)
    yield "damaged EXIF", file_of(noise(1), exif=b"Exif\0\0nonsense"), noise(1)


def transparencies():
    clean_colour, clean_grey = on_white(COLOUR, IS_CLEAR), on_white(GREY, IS_CLEAR)
    rgba, la = np.dstack([COLOUR, ALPHA]), np.dstack([GREY, ALPHA])
    for kind in ["PNG", "WEBP", "TIFF"]:
        yield f"RGBA {kind}", file_of(picture(rgba), kind, lossless=True), clean_colour
        yield f"LA {kind}", file_of(picture(la), kind, lossless=True), clean_grey
    yield "16-bit RGBA", png(rgba * 257, 6), clean_colour
    yield "16-bit LA", png(la * 257, 4), clean_grey
    yield "translucent", file_of(picture(np.dstack([0 * COLOUR, GREY]))), picture(255 - GREY)
    yield "white on clear", file_of(picture(np.dstack([0 * GREY + 255, ALPHA]))), picture(ALPHA)

    level, colour = int(GREY[0, 0]), COLOUR[0, 0]
    keyed_grey = on_white(GREY, np.equal(GREY, level))
    keyed_colour = on_white(COLOUR, np.equal(COLOUR, colour).all(axis=-1))
    palette = picture(GREY).convert("P")
    yield "grey tRNS", file_of(picture(GREY), transparency=level), keyed_grey
    yield "16-bit grey tRNS", png(GREY << 8, 0, key=[level << 8]), keyed_grey
    yield "4-bit tRNS", png(GREY >> 4, 0, 4, [3]), on_white((GREY >> 4) * 17, GREY >> 4 == 3)
    yield "RGB tRNS", file_of(noise(1), transparency=tuple(colour.tolist())), keyed_colour
    yield "16-bit RGB tRNS", png(COLOUR << 8, 2, key=colour << 8), keyed_colour
    yield "palette tRNS", file_of(palette, transparency=bytes(50)), on_white(GREY, GREY < 50)
    yield "GIF", file_of(palette, "GIF", transparency=level, optimize=False), keyed_grey


def depths():
    yield "16-bit grey", png(GREY * 257, 0), picture(GREY)
    yield "16-bit RGB", png(COLOUR * 257, 2), noise(1)
    scales = {"<u2": 257, ">u2": 257, "<u4": 0x01010101, "<i4": 257, ">i4": 1, "<f4": 1 / 255}
    for dtype, scale in (scales | {">f4": 1}).items():
        # Dimmed, so that stretching the levels would give another picture.
        yield f"{dtype} TIFF", tiff(GREY * 3 // 4 * scale, dtype), picture(GREY * 3 // 4)
    yield "big-endian RGB TIFF", tiff(COLOUR * 257, ">u2", photometric=2), noise(1)
    yield "floating-point RGB TIFF", tiff(COLOUR / 255, "<f4", photometric=2), noise(1)
    yield "white is zero", tiff(GREY * 257, "<u2", photometric=0), picture(255 - GREY)
    yield "signed", tiff(GREY * 8 - 1000, "<i2"), picture(GREY)
    yield "NaN", tiff(np.where(IS_CLEAR, np.nan, GREY), "<f4"), picture(GREY * ~IS_CLEAR)


@pytest.mark.parametrize("cases", [formats, orientations, transparencies, depths])
async def test_a_file_is_seen_as_its_clean_equal(tiny_folder, subtests, cases):
    async with making(tiny_folder) as maker:
        for name, file, clean in cases():
            with subtests.test(name):
                seen = await maker.pixels(file)
                assert seen.equal(
                    await maker.pixels(Image.fromarray(np.array(clean.convert("RGB"))))
                )


async def test_a_transparent_picture_gets_the_answer_of_its_clean_equal(engine):
    answer = await engine.say(user(png(np.dstack([COLOUR, ALPHA]) * 257, 6)))
    assert answer == await engine.say(user(on_white(COLOUR, IS_CLEAR)))
    assert answer != await engine.say(user(picture(COLOUR)))


@pytest.mark.parametrize(
    ("kind", "mode"), [("JPEG", "RGB"), ("JPEG", "CMYK"), ("AVIF", "RGB"), ("HEIF", "RGB")]
)
async def test_a_lossy_photo_is_upright_and_true_in_colour(tiny_folder, kind, mode):
    clean = noise(1, (3, 2)).resize((96, 64), Image.Resampling.BICUBIC)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    on_its_side = clean.transpose(Image.Transpose.ROTATE_90).convert(mode)
    async with making(tiny_folder) as maker:
        seen = await maker.pixels(file_of(on_its_side, kind, exif=exif.tobytes(), quality=95))
        assert (seen - await maker.pixels(clean)).abs().mean() < 0.03


@pytest.mark.parametrize("family", FAMILIES)
async def test_odd_shapes_are_served_or_refused_for_their_shape(start, tiny_folders, family):
    tiling = {"do_image_splitting": True} if family == "Idefics3" else {}
    engine = await start(model=str(tiny_folders(family)), mm_processor_kwargs=tiling)
    strips = [(3000, 1), (1, 3000)]
    is_choosy = family.startswith("Qwen")
    for size in [(1, 1), (3, 3), (150, 1), (3, 500), *([] if is_choosy else strips)]:
        assert await engine.say(user(noise(1, size)), max_tokens=2)
    for size in strips if is_choosy else []:
        with pytest.raises(openai.BadRequestError, match="aspect ratio"):
            await engine.say(user(noise(1, size)))


async def test_a_strip_is_not_scaled_up_to_gigabytes(tiny_folders):
    async with making(tiny_folders("Llava")) as maker:
        with pytest.raises(RequestError, match="aspect ratio must be under 78125"):
            await maker.make(user(Image.new("1", (100_000, 1))))


async def test_a_document_gets_a_400_that_says_what_to_send(engine):
    for kind in ["TIFF", "PDF"]:
        pages = file_of(noise(1), kind, save_all=True, append_images=[noise(2), noise(3)])
        with pytest.raises(openai.BadRequestError, match=f"{kind}.* send one image for each page"):
            await engine.say(user(pages))
