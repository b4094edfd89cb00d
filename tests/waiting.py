import asyncio
import inspect
import time


async def until(condition, patience=10):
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
