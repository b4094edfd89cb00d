"""Video files, and the parts that carry them."""

import base64
from io import BytesIO

import av
import numpy as np
from PIL import Image

from .pictures import file_of, noise


def clip(frames=12, rate=4, size=(48, 32), container="mp4", codec="libx264", **settings):
    """A scene that drifts, so that no two frames are alike and each leans on its neighbours."""
    scene = noise(frames, (6 + frames // 8, 4)).resize((size[0] + frames, size[1]))
    return clip_of(
        [scene.crop((i, 0, i + size[0], size[1])) for i in range(frames)],
        rate,
        container,
        codec,
        **settings,
    )


def clip_of(
    pictures, rate, container, codec, muxing=None, ticks=None, end=None, track=None, **options
):
    """`ticks` are the frames' times and `end` is the clip's, in units of 1/`rate` seconds.

    `track` sets the encoder's attributes, or calls its methods.
    """
    frames = [av.VideoFrame.from_image(p) if isinstance(p, Image.Image) else p for p in pictures]
    buffer = BytesIO()
    with av.open(buffer, "w", format=container, container_options=muxing) as file:
        stream = file.add_stream(codec, rate=rate, options=options)
        encoder = stream.codec_context
        encoder.width, encoder.height = frames[0].width, frames[0].height
        encoder.pix_fmt = {"gif": "rgb8", "apng": "rgb24"}.get(codec, "yuv420p")
        for name, value in (track or {}).items():
            if name.startswith("set_"):
                getattr(stream, name)(*value)
            else:
                setattr(encoder, name, value)
        packets = []
        for frame, tick in zip(frames, ticks or range(len(frames)), strict=True):
            frame.pts = tick
            packets += stream.encode(frame)
        packets += stream.encode()
        if end:
            last = max(packets, key=lambda packet: packet.pts)
            last.duration = end - last.pts
        file.mux(packets)
    return buffer.getvalue()


def animation(pictures, kind, delays, **options):
    """As Pillow writes it, with only what changes in each frame. `delays` are in milliseconds."""
    first, *rest = pictures
    return file_of(first, kind, save_all=True, append_images=rest, duration=delays, **options)


def greys(levels, size=(48, 32)):
    return [Image.new("RGB", size, (level,) * 3) for level in levels]


def every_frame(data):
    with av.open(BytesIO(data)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    return np.stack(frames).transpose(0, 3, 1, 2)


def with_box(mp4, path, box):
    """Adds `box` at the end of the one that `path` names. The movie's header must come last."""
    data, at = bytearray(mp4), mp4.rindex(b"moov")
    for name in path.encode().split():
        at = data.index(name, at)
        size = int.from_bytes(data[at - 4 : at])
        data[at - 4 : at] = (size + len(box)).to_bytes(4)
    return bytes(data[: at - 4 + size] + box + data[at - 4 + size :])


def plain_clip(*colours, rate=1, size=(64, 48)):
    return clip_of([Image.new("RGB", size, colour) for colour in colours], rate, "mp4", "libx264")


def video(data):
    url = "data:video/mp4;base64," + base64.b64encode(data).decode()
    return {"type": "video_url", "video_url": {"url": url}}


def frame_list(*files):
    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files)
    return {"type": "video_url", "video_url": {"url": url}}
