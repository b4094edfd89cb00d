"""Gives each load of an adapter a path that no other load has had.

vLLM files cached prompts under an adapter's name and path. So new weights in the old folder would
be answered from the old weights' cache. A mark made of `/` and `/.` leads to the same folder, but
is another path to the cache. It is random, so no router need remember which it has used.
"""

import re
from secrets import choice

_STEPS = 32
_MARK = re.compile(rf"(?:/\.?){{{_STEPS}}}$")


def marked(path: str) -> str:
    return unmarked(path) + "".join(choice(("/", "/.")) for _ in range(_STEPS))


def unmarked(path: str) -> str:
    return _MARK.sub("", path)


def is_marked(path: str) -> bool:
    return bool(_MARK.search(path))
