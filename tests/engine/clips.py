"""Video files, and the parts that carry them."""

import base64
from io import BytesIO

import av
from PIL import Image

from .pictures import noise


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


def clip_of(pictures, rate, container, codec, rotation=0, muxing=None, ticks=None, **options):
    """`ticks` are the frames' times, in units of 1/`rate` seconds."""
    buffer = BytesIO()
    with av.open(buffer, "w", format=container, container_options=muxing) as file:
        stream = file.add_stream(codec, rate=rate, options=options)
        stream.width, stream.height = pictures[0].size
        stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for picture, tick in zip(pictures, ticks or range(len(pictures)), strict=True):
            frame = av.VideoFrame.from_image(picture)
            frame.pts = tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return buffer.getvalue()


def plain_clip(*colours, rate=1, size=(64, 48)):
    return clip_of([Image.new("RGB", size, colour) for colour in colours], rate, "mp4", "libx264")


def video(data):
    url = "data:video/mp4;base64," + base64.b64encode(data).decode()
    return {"type": "video_url", "video_url": {"url": url}}
