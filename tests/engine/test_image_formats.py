"""Each kind of file decodes to what a viewer shows, at the size foretold, or is refused by name."""

import struct
import tracemalloc
import zlib
from io import BytesIO

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageDraw, ImageOps

from limpet.engine.errors import MediaError
from limpet.engine.media.image_formats import lazy_image
from limpet.engine.media.images import decode_image, image_size

from .pictures import file_of, noise

PHOTO = noise(1, (6, 4)).resize((96, 64), Image.Resampling.BICUBIC)
COLOUR = np.array(PHOTO)
COLOUR[:8, :8], COLOUR[:8, 8:16] = 255, 0
GREY = COLOUR[..., 1]
DEEP = COLOUR.astype(np.uint16) * 257
ALPHA = np.tile(np.repeat(np.uint8([255, 102, 0]), 32), (64, 1))
TURNED = np.rot90(COLOUR, -1)  # as orientation 6 asks


def seen(file):
    picture = decode_image(file)
    assert (picture.mode, picture.size) == ("RGB", image_size(file))
    return np.asarray(picture).astype(int)


def assert_shows(file, expected, within=0):
    expected = np.atleast_3d(np.asarray(expected))
    picture = seen(file)
    assert picture.shape[:2] == expected.shape[:2]
    assert np.abs(picture - expected).max() <= within


def assert_refused(file, cause):
    with pytest.raises(MediaError, match=cause):
        decode_image(file)


def on_white(levels):
    return (255 - (255 - np.atleast_3d(levels)) * (ALPHA[..., None] / 255)).round()


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags.tobytes()


def page_of_text():
    page = Image.new("RGB", (640, 480), "white")
    for top in range(10, 300, 20):
        ImageDraw.Draw(page).text((10, top), "The lower part of this page is blank. " * 3, "black")
    return page


JPEG_KINDS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "full chroma": {"subsampling": 0, "optimize": True},
    "restarts": {"restart_marker_rows": 1},
    "progressive with restarts": {"progressive": True, "restart_marker_blocks": 7},
}


@pytest.mark.parametrize("options", JPEG_KINDS.values(), ids=JPEG_KINDS)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_jpeg_may_lack_its_last_bytes_but_not_its_content(mode, options):
    for picture in [noise(1, (80, 60)).resize((323, 243)), page_of_text()]:
        file = file_of(picture.convert(mode), "JPEG", **options)
        whole = seen(file)
        for lost in [1, 2]:
            assert_shows(file[:-lost], whole)
        for lost in [3, 8]:
            assert (seen(file[:-lost]) != whole).any(axis=-1).mean() < 0.015
        for share in [0.3, 0.6, 0.9]:
            assert_refused(file[: int(len(file) * share)], "JPEG file is truncated")


def test_a_jpeg_that_ends_neatly_between_two_parts_is_still_refused():
    progressive = file_of(PHOTO, "JPEG", progressive=True)
    assert_refused(progressive[: progressive.rindex(b"\xff\xda")], "truncated")
    rows = file_of(PHOTO, "JPEG", restart_marker_rows=1)
    for kept in range(3):
        assert_refused(rows[: rows.index(b"\xff\xd2") + kept], "truncated")


def test_other_files_may_lack_what_follows_the_picture(subtests):
    grey = Image.fromarray(GREY)
    cases = {
        "PNG": (file_of(grey), 20),
        "GIF": (file_of(grey, "GIF"), 2),
        "WebP": (file_of(grey, "WEBP", lossless=True, xmp=b"<x/>" * 3), 20),
        "JPEG 2000": (file_of(grey, "JPEG2000"), 2),
    }
    for name, (file, trailer) in cases.items():
        with subtests.test(name):
            for lost in range(1, trailer + 1):
                assert_shows(file[:-lost], GREY)
            assert_refused(file[:-200], f"{name} file is truncated")
    turned = file_of(Image.fromarray(COLOUR), "WEBP", lossless=True, exif=exif(6) + bytes(9))
    assert_shows(turned[:-5], TURNED)


def chunk(kind, body):
    return struct.pack(">I4s", len(body), kind) + body + zlib.crc32(kind + body).to_bytes(4)


def png_with(chunks, at):
    file = file_of(Image.fromarray(COLOUR))
    return file[:at] + chunks + file[at:]


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
def test_a_png_is_read_whatever_its_metadata(at, subtests):
    padding = b" " * 2**21
    xmp, name = padding + b'<x tiff:Orientation="6"/>', b"XML:com.adobe.xmp\0"
    raw_exif = b"\nexif\n 0\n" + exif(6).hex().encode()
    cases = {
        "XMP": (chunk(b"iTXt", name + b"\0\0\0\0" + xmp), TURNED),
        "zipped XMP": (chunk(b"iTXt", name + b"\1\0en\0\0" + zlib.compress(xmp)), TURNED),
        "EXIF": (chunk(b"eXIf", exif(6)[6:]), TURNED),
        "EXIF as text": (
            chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(raw_exif)),
            TURNED,
        ),
        "comment": (chunk(b"zTXt", b"Comment\0\0" + zlib.compress(padding)), COLOUR),
        "profile": (chunk(b"iCCP", b"big\0\0" + zlib.compress(padding)), COLOUR),
        "not zlib": (chunk(b"iCCP", b"bad\0\0bad"), COLOUR),
        "bad checksum": (chunk(b"tEXt", b"a\0b")[:-4] + bytes(4), COLOUR),
    }
    for case, (chunks, expected) in cases.items():
        with subtests.test(case):
            assert_shows(png_with(chunks, at), expected)


def test_a_bomb_in_a_pngs_metadata_is_not_inflated():
    bomb = chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(bytes(2**27), 1))
    file = png_with(bomb * 4, at=33)
    tracemalloc.start()
    try:
        assert_shows(file, COLOUR)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def heic(mode, samples, **options):
    file = BytesIO()
    options |= {"quality": -1, "chroma": 444}
    pillow_heif.encode(mode, samples.shape[1::-1], samples.tobytes(), file, **options)
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_heic_is_turned_once(orientation):
    stored = Image.fromarray(COLOUR)
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    pillow_heif.register_heif_opener()  # Only this writer adds the boxes that a phone would.
    file = file_of(stored, "HEIF", exif=exif(orientation), quality=-1, chroma=444)
    assert_shows(file, ImageOps.exif_transpose(stored), within=3)


def test_a_heic_may_be_deep_grey_or_transparent():
    assert_shows(heic("RGB;16", DEEP), COLOUR, within=3)
    assert_shows(heic("I;16", DEEP[..., 1]), GREY, within=1)
    assert_shows(heic("RGBA", np.dstack([COLOUR, ALPHA])), on_white(COLOUR), within=3)
    multiplied = (COLOUR * (ALPHA[..., None] / 255)).round().astype(np.uint8)
    assert_shows(heic("RGBa", np.dstack([multiplied, ALPHA])), on_white(COLOUR), within=3)
    assert_refused(heic("RGB", COLOUR)[:-200], "HEIC file is truncated")


def test_a_heic_of_tiles_is_whole_or_refused():
    file = heic("RGB", np.tile(COLOUR, (2, 2, 1)), tile_size=64)
    assert b"grid" in file
    assert_shows(file, np.tile(COLOUR, (2, 2, 1)), within=3)
    assert_refused(file[:-200], "HEIC file is truncated")


@pytest.mark.parametrize("depth", [4, 8, 12, 16])
@pytest.mark.parametrize("container", ["jp2", "j2k"])
def test_a_jpeg_2000_of_any_depth(depth, container):
    def encoded(levels, dtype="u", zero=0):
        samples = (levels / 255 * (2**depth - 1) - zero).round().astype(f"{dtype}{1 + (depth > 8)}")
        return imagecodecs.jpeg2k_encode(samples, 0, codecformat=container, bitspersample=depth)

    within = 9 if depth == 4 else 1
    for levels in [GREY, COLOUR]:
        assert_shows(encoded(levels), levels, within)
        assert_shows(encoded(levels, "i", zero=2 ** (depth - 1)), levels, within)
        assert_shows(encoded(np.dstack([levels, ALPHA])), on_white(levels), within)


@pytest.mark.parametrize("white", [15, 100, 255, 1023, 65535])
def test_a_pgm_or_ppm_with_any_maxval(white):
    for levels, plain, binary in [(GREY, b"P2", b"P5"), (COLOUR, b"P3", b"P6")]:
        samples = (levels / 255 * white).round().astype(">u2" if white > 255 else "u1")
        header = b"\n# made by 1 scanner\n96 64\n%d\n" % white
        text = " ".join(map(str, samples.ravel())).encode()
        for file in [plain + header + text + b"\n", binary + header + samples.tobytes()]:
            assert_shows(file, levels, within=128 // white)
            assert_refused(file[:-50], "truncated")
            assert_refused(file * 2, "one image for each page")


def test_a_pbm():
    for file in [b"P1 3 2\n1 0 1 # a row\n011\n", b"P4 3 2\n\xa0\x60"]:
        assert_shows(file, [[0, 255, 0], [255, 0, 0]])
        assert_refused(file[:-2], "truncated")
        assert_refused(file * 2, "one image for each page")


def tiff(*directories, **file_options):
    file = BytesIO()
    with tifffile.TiffWriter(file, **file_options) as writer:
        for samples, options in directories:
            writer.write(samples, metadata=None, **options)
    return file.getvalue()


def tiff_modes():
    """Each one's samples, photometric interpretation, options and picture."""
    inks = np.dstack([255 - COLOUR, 0 * GREY])
    alpha, multiplied = {"extrasamples": ["unassalpha"]}, {"extrasamples": ["assocalpha"]}
    depths = {"u1": 1, "u2": 257, "u4": 0x01010101, "f2": 1 / 255, "f4": 1 / 255, "f8": 1}
    for dtype, scale in depths.items():
        for name, levels, shown in [
            ("minisblack", GREY, GREY),
            ("miniswhite", 255 - GREY, GREY),
            ("rgb", COLOUR, COLOUR),
            ("separated", inks, COLOUR),
        ]:
            levels = np.atleast_3d(levels)
            faded = levels * (ALPHA[..., None] / 255)
            for samples, options, expected in [
                (levels, {}, shown),
                (np.dstack([levels, ALPHA]), alpha, on_white(shown)),
                (np.dstack([faded, ALPHA]), multiplied, on_white(shown)),
                (np.dstack([levels, ALPHA]), {"extrasamples": ["unspecified"]}, shown),
            ]:
                yield (samples * float(scale)).astype(dtype), name, options, expected


@pytest.mark.parametrize(
    ("byteorder", "layout"),
    [
        ("<", {"planarconfig": "contig", "compression": "lzw", "predictor": True}),
        (">", {"planarconfig": "contig", "compression": "zlib", "tile": (48, 80)}),
        (">", {"planarconfig": "separate", "rowsperstrip": 24}),
    ],
)
def test_a_tiff_in_any_mode(byteorder, layout, subtests):
    for samples, photometric, options, expected in tiff_modes():
        with subtests.test(f"{photometric} {samples.dtype} {options}"):
            options = options | layout | {"photometric": photometric}
            if samples.shape[-1] == 1:
                samples, options["planarconfig"] = samples[..., 0], None
            elif layout["planarconfig"] == "separate":
                samples = np.moveaxis(samples, -1, 0)
            assert_shows(tiff((samples, options), byteorder=byteorder), expected, within=2)


def test_a_tiff_in_other_colour_spaces():
    picture = Image.fromarray(COLOUR)
    for compression in ["raw", "tiff_lzw"]:
        assert_shows(file_of(picture.convert("YCbCr"), "TIFF", compression=compression), COLOUR, 4)
        indexed = Image.fromarray(GREY).convert("PA")
        indexed.putalpha(Image.fromarray(ALPHA))
        assert_shows(file_of(indexed, "TIFF", compression=compression), on_white(GREY), 1)
    assert np.abs(seen(file_of(PHOTO, "TIFF", compression="jpeg", quality=95)) - PHOTO).mean() < 2

    lab = np.array([[[100, 0, 0], [0, 0, 0], [50, 0, 0], [60, 40, -20], [60, -30, 30]]])
    shown = [[[255] * 3, [0] * 3, [119] * 3, [199, 116, 181], [103, 158, 89]]]
    for dtype, scale in [("u1", [2.55, 1, 1]), ("u2", [655.35, 256, 256])]:
        samples = (lab * scale).round().astype(int).astype(dtype)
        assert_shows(tiff((samples, {"photometric": "cielab"})), shown, within=4)

    unscaled = np.tile(np.arange(256, dtype=np.uint16), (3, 1))
    assert_shows(tiff((GREY, {"photometric": "palette", "colormap": unscaled})), GREY)


@pytest.mark.parametrize("compression", ["zlib", "packbits", "lzw"])
def test_a_tiffs_last_strip_may_be_padded(compression):
    palette = np.tile(np.arange(256, dtype=np.uint16) * 257, (3, 1))
    for samples, options, shown in [
        (DEEP, {}, COLOUR),
        (DEEP[..., 1], {}, GREY),
        (GREY > 99, {"photometric": "miniswhite"}, (GREY <= 99) * 255),
        (GREY, {"colormap": palette}, GREY),
    ]:
        file = BytesIO(tiff((samples, options | {"compression": compression, "rowsperstrip": 16})))
        tifffile.TiffFile(file).pages.first.tags["ImageLength"].overwrite(50)
        assert_shows(file.getvalue(), shown[:50])


def test_a_lamp_does_not_darken_an_hdr_tiff():
    levels = (COLOUR / 255).astype(np.float32)
    levels[0, 0] = 500
    assert_shows(tiff((levels, {"photometric": "rgb"})), COLOUR)


def test_a_deep_tiff_is_turned_upright():
    orientation = (ExifTags.Base.Orientation, "H", 1, 6)
    assert_shows(tiff((DEEP, {"photometric": "rgb", "extratags": [orientation]})), TURNED)


def test_a_fax_gets_square_pixels():
    ink = GREY < 128
    tall = np.repeat(ink, 2, axis=0) * 255

    def fax(dpi, **options):
        return file_of(Image.fromarray(ink), "TIFF", compression="group3", dpi=dpi, **options)

    assert_shows(fax((200, 100)), tall)
    assert_shows(fax((100, 200)), np.repeat(ink, 2, axis=1) * 255)
    assert_shows(fax((200, 100), tiffinfo={ExifTags.Base.Orientation: 6}), np.rot90(tall, -1))
    for dpi in [(204, 196), (300, 1)]:
        assert_shows(fax(dpi), ink * 255)


@pytest.mark.parametrize("bigtiff", [False, True])
def test_only_pages_count_as_a_tiffs_pages(bigtiff, subtests):
    page, reduced = (COLOUR, {}), (COLOUR[::2, ::2], {"subfiletype": 1})
    mask = (GREY > 0, {"subfiletype": 4, "photometric": "mask"})
    one_page = {
        "thumbnail last": [page, reduced],
        "thumbnail first": [reduced, page],
        "mask last": [page, mask],
        "mask first": [mask, page],
        "unmarked thumbnail": [(COLOUR[::4, ::4], {}), page],
        "unmarked pyramid": [(COLOUR[::step, ::step], {"tile": (16, 16)}) for step in (1, 2, 4)],
        "levels below the page": [(COLOUR, {"subifds": 1}), reduced],
        "page below its thumbnail": [(reduced[0], {"subfiletype": 1, "subifds": 1}), page],
        "only reduced ones": [reduced, (COLOUR, {"subfiletype": 1})],
    }
    several = {
        "three pages": [page] * 3,
        "two, with thumbnails": [page, reduced] * 2,
        "one at half the dpi": [page, (COLOUR[::2, ::2], {})],
        "a slip of paper": [page, (COLOUR[:8, :24], {})],
        "a small one, marked as a page": [page, (COLOUR[::4, ::4], {"subfiletype": 2})],
        "one after many thumbnails": [page, *[reduced] * 70, page],
    }
    for name, directories in one_page.items():
        with subtests.test(name):
            assert_shows(tiff(*directories, bigtiff=bigtiff), COLOUR)
    for name, directories in several.items():
        with subtests.test(name), pytest.raises(MediaError, match="one image for each page"):
            image_size(tiff(*directories, bigtiff=bigtiff))


def test_a_photos_second_view_is_not_a_page():
    file = file_of(PHOTO, "MPO", save_all=True, append_images=[noise(2, PHOTO.size)])
    assert_shows(file, seen(file_of(PHOTO, "JPEG")))


def test_a_tiff_that_is_cut_short_or_too_large_is_refused():
    for compression in [None, "lzw", "zlib", "packbits"]:
        file = tiff((DEEP, {"photometric": "rgb", "compression": compression, "rowsperstrip": 8}))
        assert_refused(file[:-200], "TIFF file is truncated")
    assert_refused(file_of(PHOTO, "TIFF", compression="tiff_lzw")[:999], "directory is missing")

    file = BytesIO(tiff((GREY / 255, {"compression": "zlib", "tile": (64, 96)})))
    tifffile.TiffFile(file).pages.first.tags["TileLength"].overwrite(2**30)
    assert_refused(file.getvalue(), "samples take more than")


def rgb_profile(gamma, red=(0.64, 0.33), green=(0.3, 0.6)):
    primaries = [*red, 1, *green, 1, 0.15, 0.06, 1]
    white = [0.3127, 0.329, 1]
    return imagecodecs.cms_profile("rgb", whitepoint=white, primaries=primaries, gamma=gamma)


def test_a_profile_is_applied_if_the_picture_would_look_wrong_without_it():
    light = COLOUR / 255
    encoded = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light) * 255
    picture, linear = Image.fromarray(COLOUR), rgb_profile(gamma=1)
    for kind in ["PNG", "TIFF", "WEBP"]:
        assert_shows(file_of(picture, kind, icc_profile=linear, lossless=True), encoded, within=2)
    assert_shows(tiff((DEEP, {"photometric": "rgb", "iccprofile": linear})), encoded, within=2)
    clear = Image.fromarray(np.dstack([COLOUR, ALPHA]))
    assert_shows(file_of(clear, icc_profile=linear), on_white(encoded), within=2)
    linear_grey = imagecodecs.cms_profile("gray", gamma=1)
    assert_shows(file_of(Image.fromarray(GREY), icc_profile=linear_grey), encoded[..., 1], 10)

    display_p3 = rgb_profile(2.2, red=(0.68, 0.32), green=(0.265, 0.69))
    for harmless in [display_p3, linear_grey, linear[:200], b"nonsense"]:
        assert_shows(file_of(picture, icc_profile=harmless), COLOUR)


def press_profile():
    """The least of CMYK profiles. Any one ink prints as the grey whose L* is 50."""
    corners = bytes([255, 128, 128] + [128, 128, 128] * 14 + [0, 128, 128])
    ramp, matrix = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_cmyk_is_printed_by_its_profile():
    cyan = Image.new("CMYK", (96, 64), (255, 0, 0, 0))
    grey = np.full((64, 96), 119)
    for kind in ["JPEG", "TIFF"]:
        assert_shows(file_of(cyan, kind, icc_profile=press_profile()), grey, within=2)
    options = {"photometric": "separated", "extrasamples": [2], "iccprofile": press_profile()}
    assert_shows(tiff((np.dstack([np.asarray(cyan), ALPHA]), options)), on_white(grey), within=2)


@pytest.mark.parametrize(("size", "reduction"), [((12001, 9001), 2), ((16320, 12240), 4)])
def test_a_phones_largest_photo_is_read_at_reduced_scale(size, reduction):
    photo = Image.new("L", size, 200)
    photo.paste(0, (0, 0, 4000, 2000))
    file = file_of(photo, "JPEG", exif=exif(6))
    picture = decode_image(file)
    width, height = (-(-side // reduction) for side in size)
    assert picture.size == image_size(file) == (height, width)
    assert picture.getpixel((height - 1, 0)) == (0, 0, 0)
    assert picture.getpixel((0, 0)) == (200, 200, 200)


def test_a_large_heic_is_reduced_too(monkeypatch):
    monkeypatch.setattr(lazy_image, "MAX_PIXELS", 20_000)
    photo = PHOTO.resize((99, 301))
    assert_shows(heic("RGB", np.asarray(photo)), photo.reduce(2), within=3)


def test_a_photo_is_reduced_or_refused_only_past_the_limits():
    def claiming(width, height):
        file = file_of(PHOTO, "JPEG")
        at = file.index(b"\xff\xc0") + 5
        return file[:at] + struct.pack(">HH", height, width) + file[at + 4 :]

    assert image_size(claiming(10_000, 8_000)) == (10_000, 8_000)
    assert image_size(claiming(20_000, 12_500)) == (5_000, 3_125)
    for size in ((20_000, 12_501), (20_000, 20_000), (65_000, 65_000)):
        assert_refused(claiming(*size), "more than 250,000,000 pixels")
