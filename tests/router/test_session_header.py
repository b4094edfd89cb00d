import pytest

from tests.bodies import chat, image
from tests.router.rig import placed


async def test_another_header_can_mark_a_session(rig):
    await rig.start(session_header="X-Trajectory")
    replies = [
        await rig.post(chat(image(n)), headers={"x-trajectory": "t", "x-session-id": str(n)})
        for n in range(10)
    ]
    [(_, reason)] = set(map(placed, replies))
    assert reason == "session"


@pytest.mark.parametrize("none", ["none", "None"])
async def test_with_none_the_copies_of_a_prompt_stay_together(rig, none):
    await rig.start(session_header=none)
    replies = [
        await rig.post(chat(image(1)), headers={"x-session-id": str(n), "none": str(n)})
        for n in range(10)
    ]
    assert {placed(reply)[0] for reply in replies} == {rig.ranking(image(1))[0].name}
