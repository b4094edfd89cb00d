"""`failed_starts/` holds the end of vLLM 0.32's output, with one frame kept of each traceback."""

import sys
from pathlib import Path

import pytest

from limpet.tools.errors import CommandError
from limpet.tools.up.child import Child
from limpet.tools.up.devices import Share

FAILURES = Path(__file__).with_name("failed_starts")
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n'


async def cause_of(output):
    command = [sys.executable, "-c", "import sys; print(sys.argv[1]); sys.exit(1)", output]
    with pytest.raises(CommandError) as failure:
        await Child("engine-0", 0, command, {}, Share()).keep_running(has_started=lambda: False)
    return str(failure.value).removeprefix("engine-0 exited with status 1 while starting: ")


@pytest.mark.parametrize(
    ("failure", "start", "detail", "lines"),
    [
        ("unknown_flag", "vllm: error: unrecognized arguments", "--no-such-flag", 1),
        ("missing_model", "huggingface_hub.errors.LocalEntryNotFound", "Cannot find", 1),
        ("context_too_long", "pydantic_core", "max_model_len (999999) is greater", 3),
        ("worker_out_of_memory", "ValueError: Available memory", "--gpu-memory-utilization", 1),
    ],
)
async def test_a_real_failure_is_named(failure, start, detail, lines):
    cause = await cause_of((FAILURES / f"{failure}.txt").read_text())
    assert cause.startswith(start)
    assert detail in cause
    assert len(cause.splitlines()) == lines


@pytest.mark.parametrize(
    "output",
    [
        f"{TRACEBACK}KeyError: 1\n\nDuring handling of the above:\n\n{TRACEBACK}OSError: full",
        f"{TRACEBACK}OSError: full\n\nDuring handling:\n\n{TRACEBACK}Exception: See root cause",
        f"{TRACEBACK}OSError: full\nException ignored in: <function>\n{TRACEBACK}KeyError: 1",
        f"{TRACEBACK}OSError: full\ntracker.py:254: UserWarning: leaked semaphore objects",
        f"{TRACEBACK}OSError: full\n[rank0]:[W101 00:00:00.0 group.cpp:1] Warning: not destroyed",
        f"{TRACEBACK}(Worker pid=2) Loading\nOSError: full\nINFO 01-01 00:00:00 [a.py:1] Bye",
        "".join(f"\x1b[36m(A pid=1)\x1b[0m {s}\n" for s in f"{TRACEBACK}OSError: full".split("\n")),
        f"{TRACEBACK}KeyError: 1\nlimpet: OSError: full",
        "Loading\nOSError: full",
    ],
)
async def test_what_surrounds_the_cause_is_left_out(output):
    assert await cause_of(output) == "OSError: full"


async def test_a_traceback_that_was_only_a_warning_is_not_the_cause():
    warning = f"{TRACEBACK}ImportError: optional".splitlines()
    output = "".join(f"WARNING 01-01 00:00:00 [a.py:1] {line}\n" for line in warning)
    assert await cause_of(f"{output}Illegal instruction") == "Illegal instruction"
