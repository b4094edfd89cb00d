"""Chosen frames of a video file, decoding as few others as its codec allows."""

from collections.abc import Collection, Iterator
from itertools import islice

import av
from av.video.frame import PictureType
from av.video.stream import VideoStream
from PIL import Image

from ...errors import MediaError
from . import limits
from .containers import blaming_the_file, decoder_for, demux, open_track
from .cropping import read_margins
from .display import Display
from .packets import PacketIndex

# Some packets bring no picture of their own: a second field, a hidden reference, a placeholder.
# More than this many in a row mean damage.
_MOST_SKIPPED = 8


class Track:
    """The video in a file that FFmpeg reads. Opening it decodes no further than the first frame."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        with open_track(data) as track:
            limits.check_frame_size(track.codec_context.width, track.codec_context.height)
            self._index = PacketIndex(track)
        with open_track(data) as track:
            # Only a decoded frame carries the display matrix.
            place, frame = self._first_frame(track)
            aspect = track.sample_aspect_ratio or track.codec_context.sample_aspect_ratio or 1
            self._display = Display(frame, read_margins(track), float(aspect))
            self._places = self._index.shown_from(place)
            self.timeline = self._index.timeline(track, self._places)
        self.size = self._display.size
        self._pixels = frame.width * frame.height
        self._numbers = {place: number for number, place in enumerate(self._places)}

    def check(self, numbers: Collection[int]) -> None:
        limits.check_decoding_work((len(self._needed(numbers)) or max(numbers) + 1) * self._pixels)

    def pictures(self, numbers: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
        missing = set(numbers)
        # Whatever skimming cannot reach is found by playing the video from its start.
        for frames in (self._skim(self._needed(numbers)), self._play()):
            for number, frame in frames:
                if number in missing:
                    with blaming_the_file():
                        picture = self._display.show(frame)
                    yield number, picture
                    missing.remove(number)
                if not missing:
                    return
        raise MediaError(f"the video is truncated or damaged (frame {min(missing)} is missing)")

    def _first_frame(self, track: VideoStream) -> tuple[int, av.VideoFrame]:
        try:
            return next(self._decode(track, self._index.playable))
        except StopIteration:
            raise MediaError("the video is damaged, or has no frames to show") from None
        except av.ArgumentError:  # How a decoder refuses a frame that is too large.
            raise MediaError(
                "the video is damaged, or its frames have more than "
                f"{limits.MAX_FRAME_PIXELS:,} pixels"
            ) from None

    def _needed(self, numbers: Collection[int]) -> set[int]:
        """The places of the packets that these frames depend on, or none if nothing tells."""
        if not self._index.knows_order:
            return set()
        return self._index.needed_for([self._places[number] for number in numbers])

    def _skim(self, needed: set[int]) -> Iterator[tuple[int, av.VideoFrame]]:
        if not needed:
            return
        with open_track(self._data) as track:
            for place, frame in self._decode(track, needed):
                if place in self._numbers:
                    yield self._numbers[place], frame

    def _play(self) -> Iterator[tuple[int, av.VideoFrame]]:
        """Every frame in turn. Where a packet brings no picture, the last one stays on screen."""
        due, last = 0, None
        with open_track(self._data) as track:
            for place, frame in self._decode(track, self._index.playable):
                lead = 0 if self._index.knows_order else track.codec_context.reorder_depth
                number = max(due, self._numbers.get(place, 0) - lead)
                yield from _held(last, range(due, number))
                yield number, frame
                due, last = number + 1, frame
        yield from _held(last, range(due, len(self._places)))

    def _decode(
        self, track: VideoStream, places: Collection[int]
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """The whole pictures in the packets at `places`, each with the place of its own packet.

        It reads past the other packets and does not seek, which is inexact in some formats.
        """
        decoder, work = decoder_for(track), 0
        packets = (packet for packet in demux(track) if packet.size)
        is_whole = self._index.playable.start in places
        for place, packet in enumerate(islice(packets, max(places) + 1)):
            if place not in places:
                continue
            # A decoder hands a packet's time on to its frame. Real times can repeat or be absent.
            packet.pts = place
            is_last = place + 1 not in places
            for frame in decoder.decode(packet) + (decoder.decode(None) if is_last else []):
                # A live stream's "keyframes" may each refresh only a part of the picture.
                is_whole |= frame.key_frame and frame.pict_type == PictureType.I
                if is_whole:
                    yield place if frame.pts is None else frame.pts, frame
            work += decoder.width * decoder.height
            limits.check_decoding_work(work)
            if is_last:
                decoder.flush_buffers()
                is_whole = False


def _held(frame: av.VideoFrame | None, numbers: range) -> list[tuple[int, av.VideoFrame]]:
    if frame is None or len(numbers) > _MOST_SKIPPED:
        return []
    return [(number, frame) for number in numbers]
