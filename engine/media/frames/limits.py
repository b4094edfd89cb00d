"""How much memory and time one video may cost."""

from ...errors import MediaError

MAX_FRAMES = 250_000
# Each frame of a list is a file of its own, and costs far more to open than a packet does.
MAX_LISTED_FRAMES = 10_000
MAX_FRAME_PIXELS = 8192 * 4320
# Sampled frames are held together at full size: this is 64 of 4K, or 289 of 1080p.
MAX_SAMPLED_PIXELS = 600_000_000
# A frame needs the frames since its keyframe. This bounds that work to 19,000 frames of 1080p.
MAX_DECODED_PIXELS = 40_000_000_000


def check_frame_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise MediaError(f"the video has more than {MAX_FRAMES:,} frames")


def check_frame_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise MediaError(f"the video's frames have more than {MAX_FRAME_PIXELS:,} pixels")


def check_sample_size(count: int, width: int, height: int) -> None:
    if count * width * height > MAX_SAMPLED_PIXELS:
        raise MediaError(
            f"the {count:,} frames sampled from the video have more than "
            f"{MAX_SAMPLED_PIXELS:,} pixels; send a shorter or smaller video"
        )


def check_decoding_work(pixels: int) -> None:
    if pixels > MAX_DECODED_PIXELS:
        raise MediaError(
            f"sampling the video means decoding more than {MAX_DECODED_PIXELS:,} pixels; "
            "send a shorter or smaller video, or one with more keyframes"
        )
