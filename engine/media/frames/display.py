"""From a decoded frame to the picture on a player's screen."""

import struct
from math import atan2, cos, degrees, radians, sin

import av
from av.filter import Graph
from av.sidedata.sidedata import Type as SideData
from PIL import Image, ImageOps

from ...errors import MediaError
from . import limits
from .colour import check_colours, to_picture
from .cropping import Margins


class Display:
    """Shows each frame of a track at one `size`: cropped, with square pixels, and upright."""

    def __init__(self, first: av.VideoFrame, margins: Margins, pixel_aspect: float) -> None:
        check_colours(first)
        limits.check_frame_size(first.width, first.height)
        self._stored_size = first.width, first.height
        width = first.width - margins.left - margins.right
        height = first.height - margins.top - margins.bottom
        if min(width, height) < 1:
            raise MediaError("the video's cropping leaves nothing to show")
        self._box = margins.left, margins.top, margins.left + width, margins.top + height
        self._square_size = max(round(width * pixel_aspect), 1), height
        limits.check_frame_size(*self._square_size)
        self._is_mirrored, self._angle = _orientation(first)
        self.size = _turned_size(self._square_size, self._angle)
        limits.check_frame_size(*self.size)

    def show(self, frame: av.VideoFrame) -> Image.Image:
        picture = to_picture(_deinterlaced(frame) if frame.interlaced_frame else frame)
        if picture.size != self._stored_size:  # A recorded call changes size as it goes.
            picture = ImageOps.pad(picture, self._stored_size, color="black")
        if self._box != (0, 0, *picture.size):
            picture = picture.crop(self._box)
        if self._square_size != picture.size:
            picture = picture.resize(self._square_size)
        if self._is_mirrored:
            picture = ImageOps.mirror(picture)
        if self._angle:
            turned = picture.rotate(self._angle, Image.Resampling.BILINEAR, expand=True)
            picture = turned if turned.size == self.size else turned.resize(self.size)
        return picture


def _orientation(frame: av.VideoFrame) -> tuple[bool, int]:
    """The display matrix as whether to mirror, and then the degrees to turn anticlockwise."""
    matrix = frame.side_data.get(SideData.DISPLAYMATRIX)
    if matrix is None:
        return False, 0
    a, b, _, c, d, *_ = struct.unpack_from("9i", bytes(matrix))
    is_mirrored = a * d < b * c
    sign = -1 if is_mirrored else 1
    return is_mirrored, round(degrees(atan2(-sign * b, sign * a)))


def _turned_size(size: tuple[int, int], angle: int) -> tuple[int, int]:
    width, height = size
    along, across = abs(cos(radians(angle))), abs(sin(radians(angle)))
    return round(width * along + height * across), round(width * across + height * along)


def _deinterlaced(frame: av.VideoFrame) -> av.VideoFrame:
    """Given one frame alone, yadif redraws the lines that comb, and keeps the detail elsewhere."""
    graph = Graph()
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
        time_base="1",
    )
    graph.link_nodes(source, graph.add("yadif"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    graph.vpush(None)
    return graph.vpull()
