import asyncio
import inspect
import time

PATIENCE = 60  # seconds; only a test that has already failed waits this long


async def until(condition, patience=PATIENCE):
    """Polls until `condition()`, awaited if need be, is true. Returns its value."""
    deadline = time.monotonic() + patience
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)
