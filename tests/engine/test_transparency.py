"""A transparent picture is put on white, unless some of it would vanish there."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from limpet.engine.media.images import decode_image
from limpet.engine.media.transparency import flatten

from .pictures import file_of, noise

WHITE, BLACK, GREY = (255, 255, 255), (0, 0, 0), (128, 128, 128)


def lettering(*inks, size=(240, 160), under=None):
    picture = Image.new("RGBA", size)
    draw = ImageDraw.Draw(picture)
    if under:
        draw.rounded_rectangle((4, 4, size[0] - 5, size[1] - 5), 12, under)
    for line, ink in enumerate(inks):
        draw.text((20, 20 + 30 * line), "Total: 42", ink, font_size=20)
    return picture


def beside_a_photo(picture):
    picture.paste(noise(1, (110, 150)), (125, 5))
    return picture


def with_dark_fringe(picture):
    """As when premultiplied colours are saved as if they were straight."""
    return Image.frombytes("RGBA", picture.size, picture.convert("RGBa").tobytes())


def with_specks(picture):
    for x in range(10, 100, 10):
        picture.putpixel((x, 150), WHITE)
    return picture


def shadowed(picture):
    shadow = Image.new("RGBA", picture.size)
    shadow.putalpha(picture.getchannel("A").filter(ImageFilter.GaussianBlur(2)))
    return Image.alpha_composite(shadow, picture)


CASES = {
    "white text": (lettering("white"), BLACK),
    "pale text": (lettering("#e0e8d0"), BLACK),
    "light grey text": (lettering("#d0d0d0"), BLACK),
    "faint white text": (lettering("#ffffff40"), BLACK),
    "white text with a dark fringe": (with_dark_fringe(lettering("white")), BLACK),
    "white text on frosted glass": (lettering("white", under="#ffffff30"), BLACK),
    "white text in a large picture": (lettering("white", size=(3000, 2000)), BLACK),
    "white text beside a photo": (beside_a_photo(lettering("white")), BLACK),
    "a white shape": (lettering(under="white"), BLACK),
    "black and white text": (lettering("black", "black", "black", "white"), GREY),
    "black, grey and white text": (lettering("black", "grey", "white"), (64, 64, 64)),
    "black text": (lettering("black"), WHITE),
    "yellow text": (lettering("gold"), WHITE),
    "black text with light grey": (lettering("black", "#d9d9d9"), WHITE),
    "a translucent card": (lettering("#00000066", under="#ffffff66"), WHITE),
    "a watermark": (lettering("#00000030"), WHITE),
    "white text on a badge": (lettering("white", under="navy"), WHITE),
    "black text on a white card": (lettering("black", under="white"), WHITE),
    "a window with a shadow": (shadowed(lettering("black", under="white")), WHITE),
    "a cut-out with specks": (with_specks(beside_a_photo(lettering())), WHITE),
    "nothing": (lettering(), WHITE),
}


@pytest.mark.parametrize(("picture", "background"), CASES.values(), ids=CASES)
def test_the_background_shows_all_of_the_content(picture, background):
    shown = Image.alpha_composite(Image.new("RGBA", picture.size, background), picture)
    assert flatten(picture) == shown.convert("RGB")


def test_white_is_visible_however_transparency_is_stored(subtests):
    ink = np.asarray(lettering("white"))[..., 3] > 127
    indexed = Image.fromarray(ink.astype(np.uint8))
    indexed.putpalette([*WHITE, *WHITE])
    all_white = Image.new("L", indexed.size, 255)
    files = {
        "alpha alone": file_of(Image.merge("LA", [all_white, Image.fromarray(ink).convert("L")])),
        "palette": file_of(indexed, transparency=0),
        "GIF": file_of(indexed, "GIF", transparency=0, optimize=False),
        "one bit": file_of(Image.fromarray(ink), transparency=0),
        "16-bit key": file_of(Image.fromarray(ink + np.uint16(65534)), transparency=65534),
    }
    for name, file in files.items():
        with subtests.test(name):
            assert np.array_equal(decode_image(file).convert("L"), ink * 255)
