"""Opens a video file with FFmpeg, which may read those bytes and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from ...errors import MediaError
from . import limits

_FORMATS = "MP4, MOV, WebM, MKV, AVI, MPEG-TS, MPEG-PS, OGV, FLV, WMV, MXF, or an animation"
_OPTIONS = {
    # FFmpeg also knows playlists, which would have it open the files and URLs that they name.
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,ogg,flv,asf,mxf,dv,rm,ivf,yuv4mpegpipe,"
    "gif,apng,h264,hevc,mpegvideo",
    "protocol_whitelist": "none",
}
# Frames can grow after the header that announced their size. A decoder counts its padding too.
_DECODER_OPTIONS = {"max_pixels": str(limits.MAX_FRAME_PIXELS * 21 // 20)}
# On opening a file, FFmpeg decodes a little of each track to learn about it. PyAV can limit the
# size of those frames only if the file's header lists its tracks, which these formats' do not.
_HEADERLESS = ("flv", "mpeg")
_NO_DECODING = {"codec_whitelist": "none"}
_COVER_ART = Disposition.attached_pic | Disposition.timed_thumbnails
# FFmpeg's own VP8 and VP9 decoders drop WebM's alpha channel.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


@contextmanager
def open_track(data: bytes) -> Iterator[VideoStream]:
    """The track that a player would show. FFmpeg's errors within are blamed on the file."""
    container = _open(data, _OPTIONS | _NO_DECODING)
    if container.format.name not in _HEADERLESS:
        container.close()
        container = _open(data, _OPTIONS)
    with container, blaming_the_file():
        yield _main_track(container)


def decoder_for(track: VideoStream) -> av.VideoCodecContext:
    decoder = track.codec_context
    has_alpha = any(tag.lower() == "alpha_mode" for tag in track.metadata)
    if has_alpha and decoder.name in _ALPHA_DECODERS:
        decoder = av.Codec(_ALPHA_DECODERS[decoder.name]).create("video")
    # By default, a codec's left crop is rounded down to keep the rows aligned.
    decoder.options = {**_DECODER_OPTIONS, "flags": "+unaligned"}
    return decoder


def demux(track: VideoStream) -> Iterator["av.Packet[VideoStream]"]:
    assert isinstance(track.container, InputContainer)
    return track.container.demux(track)


@contextmanager
def blaming_the_file() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError, ValueError, IndexError) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise MediaError(f"the video is truncated or damaged ({cause})") from None


def _open(data: bytes, options: dict[str, str]) -> InputContainer:
    try:
        return av.open(BytesIO(data), "r", options=_DECODER_OPTIONS, container_options=options)
    except (av.FFmpegError, OSError, ValueError):
        raise MediaError(f"the file is not a whole video in a known format ({_FORMATS})") from None


def _main_track(container: InputContainer) -> VideoStream:
    tracks = [track for track in container.streams.video if not track.disposition & _COVER_ART]
    best = container.streams.best("video")
    # An animated AVIF's default track is a still, for viewers that cannot play the other.
    track = max(tracks, key=lambda track: (track.frames != 1, track is best), default=None)
    if track is None or track.codec_context is None:
        raise MediaError("the file has no video track in a known codec")
    return track
