"""What a track's packets say without being decoded: when each is shown, and what it needs."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from ...errors import MediaError
from . import limits
from .containers import demux
from .timeline import Timeline

# A broadcast's clock may start anew at any point, as it does where two recordings are joined.
_BROADCAST_FORMATS = ("mpegts", "mpeg")
# In seconds: a longer step of such a clock is a jump, and not a still picture.
_LONGEST_STEP = 60
# A last frame that claims to be briefer than this has no real duration on record.
_BRIEFEST_FRAME = 0.01
# Sound often starts a moment before the picture. Only a longer wait is meant to be seen.
_BRIEFEST_WAIT = 1
_USUAL_FPS = 25


class _Packet(NamedTuple):
    """One frame as stored. Its times are in seconds, and `shown_at` is unknown in some formats."""

    decoded_at: float
    shown_at: float | None
    duration: float
    is_keyframe: bool
    is_shown: bool
    changes_setup: bool


class _Clock:
    """Turns a track's timestamps into seconds. It fills in missing ones, and runs on over jumps."""

    def __init__(self, track: VideoStream) -> None:
        self.unit = float(track.time_base or 0)
        self._format = track.container.format.name
        self._usual_step = 1 / float(track.guessed_rate or _USUAL_FPS)
        self._last: float | None = None
        self._due = self._shift = 0.0

    def times_of(self, packet: "av.Packet[VideoStream]") -> tuple[float, float | None]:
        """When the next packet is decoded, and when it is shown."""
        may_jump = self._format in _BROADCAST_FORMATS
        decoded_at = self._due if packet.dts is None else packet.dts * self.unit + self._shift
        if may_jump and self._last is not None and _is_jump(self._last, decoded_at):
            self._shift += self._due - decoded_at
            decoded_at = self._due
        self._last = decoded_at
        self._due = decoded_at + ((packet.duration or 0) * self.unit or self._usual_step)

        # AVI numbers its packets, and FFmpeg only guesses when each is shown.
        if packet.pts is None or self._format == "avi":
            return decoded_at, None
        shown_at = packet.pts * self.unit + self._shift
        return decoded_at, None if may_jump and _is_jump(decoded_at, shown_at) else shown_at


class PacketIndex:
    """Knows each packet by its place in the order of decoding, which is not that of showing."""

    def __init__(self, track: VideoStream) -> None:
        self._packets = packets = _read(track)
        self._times = [packet.shown_at for packet in packets if packet.shown_at is not None]
        # If not, the decoder sorts the frames out, and they take the packets' times in turn.
        self.knows_order = len(self._times) == len(packets)
        if not self.knows_order:
            self._times = [packet.decoded_at for packet in packets]
        self._keyframes = [place for place, packet in enumerate(packets) if packet.is_keyframe]
        if track.container.format.name == "apng" or not self._keyframes:
            self._keyframes = [0]  # An APNG flags every frame, though each draws over the last.
        # A capture of a live stream starts with packets that lean on what came before it.
        self.playable = range(self._keyframes[0], len(packets))

    def shown_from(self, first: int) -> list[int]:
        """The places of the frames that a player shows, in that order, from the one at `first`."""
        shown = (place for place in self.playable if self._packets[place].is_shown)
        later = (place for place in shown if self._times[place] >= self._times[first])
        return sorted(later, key=self._times.__getitem__)

    def needed_for(self, places: Sequence[int]) -> set[int]:
        """The places of the packets that must be decoded to get those at `places`."""
        earlier = range(self.playable.start, max(places))
        setups = [place for place in earlier if self._packets[place].changes_setup]
        ends: dict[int, int] = {}
        for place in (*setups, *places):
            start = self._keyframe_for(place)
            ends[start] = max(ends.get(start, 0), place)
        return {place for start, end in ends.items() for place in range(start, end + 1)}

    def timeline(self, track: VideoStream, shown: list[int]) -> Timeline:
        declared_fps = float(track.average_rate or track.guessed_rate or 0)
        first, last = self._times[shown[0]], self._times[shown[-1]]
        if (duration := self._last_duration(track, shown[-1])) < _BRIEFEST_FRAME:
            mean = (last - first) / max(len(shown) - 1, 1)
            duration = mean or 1 / (declared_fps or _USUAL_FPS)
        origin = _origin(track, first)
        starts = [0.0, *(self._times[place] - origin for place in shown[1:])]
        return Timeline(starts, last + duration - origin, declared_fps)

    def _keyframe_for(self, place: int) -> int:
        nearest = bisect_right(self._keyframes, place) - 1
        # In an open group, the frames that are shown before its keyframe lean on the group before.
        if nearest and self._times[place] < self._times[self._keyframes[nearest]]:
            nearest -= 1
        return self._keyframes[nearest]

    def _last_duration(self, track: VideoStream, place: int) -> float:
        duration = self._packets[place].duration
        if "mp4" in track.container.format.name and track.duration and track.time_base:
            # MP4 lists durations in the order of decoding, and an edit list can end a frame early.
            end = float(((track.start_time or 0) + track.duration) * track.time_base)
            duration = max(duration, self._packets[-1].duration)
            if end > self._times[place]:
                duration = min(duration, end - self._times[place])
        return duration


def _read(track: VideoStream) -> list[_Packet]:
    clock = _Clock(track)
    packets: list[_Packet] = []
    is_cut_short = False
    for packet in demux(track):
        duration = (packet.duration or 0) * clock.unit
        if packet.size:
            flags = packet.is_keyframe, not packet.is_discard, packet.has_sidedata("new_extradata")
            packets.append(_Packet(*clock.times_of(packet), duration, *flags))
            limits.check_frame_count(len(packets))
            is_cut_short = packet.is_corrupt
        elif packets:  # Theora's way to say that the picture stays as it is.
            packets[-1] = packets[-1]._replace(duration=packets[-1].duration + duration)
    if not packets:
        raise MediaError("the video has no frames")
    if is_cut_short:
        raise MediaError("the video is truncated")
    return packets


def _is_jump(earlier: float, later: float) -> bool:
    return not -1e-6 <= later - earlier <= _LONGEST_STEP


def _origin(track: VideoStream, first: float) -> float:
    """The time at which a player's clock reads zero, given that of the first frame."""
    container = track.container
    assert isinstance(container, InputContainer)
    if container.start_time is None or container.format.name in _BROADCAST_FORMATS:
        return first
    start = container.start_time / av.time_base
    return start if first - start >= _BRIEFEST_WAIT else first
