"""The margins that a container hides: MP4's clean aperture, or Matroska's pixel crop."""

from io import BytesIO
from typing import NamedTuple

import av
from av.video.stream import VideoStream

# Matroska's element IDs: Segment, Tracks, TrackEntry, Video; PixelCropLeft, Top, Right, Bottom.
_PATH = (0x18538067, 0x1654AE6B, 0xAE, 0xE0)
_SIDES = (0x54CC, 0x54BB, 0x54DD, 0x54AA)


class Margins(NamedTuple):
    """In pixels of the frame as it is stored."""

    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0


def read_margins(track: VideoStream) -> Margins:
    """FFmpeg reads them from any container, but PyAV has no way to ask it for them.

    So FFmpeg writes a Matroska header for the track, and they are read back from that.
    """
    header = BytesIO()
    try:
        with av.open(header, "w", format="matroska") as container:
            container.add_stream_from_template(track, opaque=True)
            container.start_encoding()
    except (av.FFmpegError, ValueError):  # Matroska cannot hold this codec.
        return Margins()
    elements = _elements(header.getvalue())
    for name in _PATH:
        elements = _elements(elements.get(name, b""))
    return Margins(*(int.from_bytes(elements.get(side, b"")) for side in _SIDES))


def _elements(data: bytes) -> dict[int, bytes]:
    """One level of EBML, where an element is an ID, a size, and that many bytes."""
    elements, stream = {}, BytesIO(data)
    while name := _read_number(stream):
        size = _read_number(stream)
        length_mark = 1 << size.bit_length() >> 1
        elements[name] = stream.read(size - length_mark)
    return elements


def _read_number(stream: BytesIO) -> int:
    """The leading zeros of its first byte count the bytes that follow."""
    first = stream.read(1)
    return int.from_bytes(first + stream.read(8 - int.from_bytes(first).bit_length()))
