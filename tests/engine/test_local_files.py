"""`file://` URLs, which lmms-eval sends for the videos on its disk."""

import os

import pytest

from limpet.engine.errors import RequestError, StartupError

from .clips import clip, video
from .pictures import user
from .prompt_maker import making


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "media").mkdir()
    for path in (folder / "a #1 50%25.mp4", tmp_path / "media-other.mp4"):
        path.write_bytes(clip())
    return folder


async def test_a_file_in_the_folder_is_read_however_it_is_spelled(tiny_folder, folder):
    [path] = folder.iterdir()
    async with making(tiny_folder, allowed_local_media_path=str(folder)) as maker:
        for part in (video(clip()), {"video_url": path.as_uri()}, {"video_url": f"file://{path}"}):
            await maker.make(user(part))
        assert maker.encodings == 1
        path.write_bytes(clip(16))
        await maker.make(user({"video_url": path.as_uri()}))
        assert maker.encodings == 2


async def test_nothing_else_is_read(tiny_folder, folder):
    [path] = folder.iterdir()
    async with making(tiny_folder) as maker:
        with pytest.raises(RequestError, match=r"no local files.*--allowed-local-media-path"):
            await maker.make(user({"video_url": path.as_uri()}))

    (folder / "link").symlink_to(folder.parent / "media-other.mp4")
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    endings = ["-other.mp4", "/../media-other.mp4", "/link", "/loop", "/pipe", "", "/%00", "/no"]
    async with making(tiny_folder, allowed_local_media_path=str(folder)) as maker:
        for ending in [*endings, "/" + "n" * 300]:
            with pytest.raises(RequestError, match="no such file in the folder"):
                await maker.make(user({"video_url": f"file://{folder}{ending}"}))
        os.truncate(path, 2**30)
        with pytest.raises(RequestError, match="over 256 MiB"):
            await maker.make(user({"video_url": path.as_uri()}))

    with pytest.raises(StartupError, match="is not a folder"):
        async with making(tiny_folder, allowed_local_media_path=str(path)):
            pass
