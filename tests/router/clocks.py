"""Time that passes only when a test lets it."""

import asyncio


class HeldClock:
    """Stands still unless `now` is moved, so a process that is stalled overruns no timeout."""

    def __init__(self):
        self.now = 0.0

    async def run(self):
        """Keeps time for ever, but counts a slow turn of the event loop as a quick one."""
        while True:
            await asyncio.sleep(0.01)
            self.now += 0.01
