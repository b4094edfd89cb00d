"""Makes pictures that no engine has seen, with no imaging library."""

import os
import struct
import zlib
from base64 import b64encode

_CELLS = 7  # along each side


def new_picture(side: int) -> str:
    """A PNG data URL of a square of randomly coloured cells. `side` is a multiple of 7."""
    cell = side // _CELLS
    # Each row of a PNG starts with the number of its filter, and 0 is none.
    rows = (b"\0" + b"".join(os.urandom(3) * cell for _ in range(_CELLS)) for _ in range(_CELLS))
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0),  # 8-bit RGB
        b"IDAT": zlib.compress(b"".join(row * cell for row in rows), level=1),
        b"IEND": b"",
    }
    file = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
    return "data:image/png;base64," + b64encode(file).decode()
