"""What the state machines share: an event loop that runs only between their steps."""

import asyncio

from hypothesis import Phase, settings
from hypothesis.stateful import RuleBasedStateMachine

from limpet.router.config.address import EngineAddress
from limpet.router.config.settings import RouterSettings
from limpet.router.fleet.engine import locate
from limpet.router.fleet.listing import Listing

SETTINGS = RouterSettings()
# Shrinking a failure takes minutes here, and its steps are readable without.
QUICK = settings(max_examples=150, phases=[Phase.generate])
# More turns than the longest chain of tasks that wake each other in one step.
TURNS = 10


def location(name, ranks=None):
    address = EngineAddress.model_validate({"url": name, "name": name, "data_parallel_size": ranks})
    return locate(address, "flag", SETTINGS)


def listing(*models):
    return Listing(dict.fromkeys(models, False))


class AsyncMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.tasks = []

    def do(self, *actions):
        """Calls all the actions in one turn of the loop, then lets what they woke run."""

        async def run():
            for action in actions:
                action()
            for _ in range(TURNS):
                await asyncio.sleep(0)

        self.loop.run_until_complete(run())
        for task in self.tasks:
            if task.done() and not task.cancelled():
                task.result()

    def start(self, coroutine):
        self.tasks.append(task := self.loop.create_task(coroutine))
        return task

    def teardown(self):
        try:
            self.do(*(task.cancel for task in self.tasks))
            self.check_at_rest()
        finally:
            self.loop.close()

    def check_at_rest(self):
        raise NotImplementedError
