"""Files that change while a job runs, and files that are large."""

import json

from tests.batch.jobs import line
from tests.bodies import image, image_part, user


def about(path, question="What is this?", kind="image_url"):
    return {"model": "m", "messages": [user({"type": kind, kind: {"url": path}}, question)]}


def on_first_request(engine, action):
    async def answer(request):
        if len(engine.received) == 1:
            action()
        return await engine.ok(request)

    engine.answer = answer


async def test_a_picture_that_changes_is_never_answered_under_its_old_digest(rig, folder):
    def change():
        pictures["edited"].write_bytes(image("new"))
        (spare := folder.path / "spare").write_bytes(image("new", 999))
        spare.replace(pictures["replaced"])
        pictures["deleted"].unlink()
        pictures["saved again"].write_bytes(image("saved again"))

    [engine] = (await rig.start(1)).engines
    names = "edited", "replaced", "deleted", "saved again"
    pictures = {name: folder.path / f"{name}.png" for name in names}
    for name, path in pictures.items():
        path.write_bytes(image(name))
    first = [line(f"n{number}") for number in range(40)]
    folder.write([*first, *(line(name, about(f"{name}.png")) for name in names)])
    on_first_request(engine, change)
    assert (await folder.run_in_process()).errors == {"bad_line": 3}
    assert "'edited.png' has changed" in folder.results["edited"]["error"]["message"]
    assert len(engine.received) == 41

    pictures["deleted"].write_bytes(image("new"))
    assert (await folder.run()).status == 0
    parts = [json.loads(got.body)["messages"][0]["content"][0] for got in engine.received[41:]]
    assert (len(parts), parts.count(image_part(image("new")))) == (3, 2)
