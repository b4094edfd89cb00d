"""Probes, failures and changes of membership come in any order. The fleet stays consistent."""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule

from limpet.router.fleet.catalog import Catalog
from limpet.router.fleet.engine import State
from limpet.router.fleet.fleet import Fleet
from tests.router.machines import QUICK, AsyncMachine, listing, location

CAP = 2
MODELS = ("x", "y")
NEVER = 1e6


class FleetMachine(AsyncMachine):
    """Late news is part of it: a probe or a reply may be about an engine that has left."""

    def __init__(self):
        super().__init__()
        self.fleet = Fleet(CAP)
        self.catalog = Catalog(self.fleet)
        self.known, self.as_last_told = [], []
        self.fleet.observers.append(self.listen)

    def listen(self):
        self.as_last_told = self.summary()

    def summary(self):
        return [
            (each, each.state, each.capacity, each.listing and set(each.listing.models))
            for each in self.fleet.engines
        ]

    def any_engine(self, data):
        return data.draw(st.sampled_from(self.known))

    @rule(servers=st.dictionaries(st.sampled_from("abc"), st.sampled_from([None, None, 2])))
    def change_members(self, servers):
        self.do(lambda: self.fleet.become(location(*server) for server in servers.items()))
        assert list(self.fleet.servers) == list(servers)
        self.known += (engine for engine in self.fleet.engines if engine not in self.known)

    @precondition(lambda self: self.known)
    @rule(data=st.data(), models=st.none() | st.sets(st.sampled_from(MODELS)))
    def pass_a_probe(self, data, models):
        engine = self.any_engine(data)
        self.do(lambda: self.fleet.mark_alive(engine))
        listed = None if models is None else listing(*sorted(models))
        self.do(lambda: self.fleet.mark_listed(engine, listed))

    @precondition(lambda self: self.known)
    @rule(data=st.data())
    def fail_a_probe(self, data):
        engine = self.any_engine(data)
        self.do(lambda: self.fleet.mark_down(engine, "refused"))
        assert not engine.capacity

    @precondition(lambda self: self.known)
    @rule(data=st.data())
    def take_a_step_through_an_ejection(self, data):
        engine = self.any_engine(data)
        steps = {
            State.UP: lambda: self.fleet.eject(engine, "errors"),
            State.EJECTED: lambda: self.fleet.put_on_trial(engine),
            State.ON_TRIAL: lambda: self.fleet.bring_up(engine),
        }
        self.do(steps.get(engine.state, lambda: None))

    @precondition(lambda self: self.known)
    @rule(data=st.data(), is_asleep=st.booleans())
    def sleep_or_wake(self, data, is_asleep):
        engine = self.any_engine(data)
        self.do(lambda: self.fleet.set_asleep(engine, is_asleep))
        assert not (is_asleep and engine.capacity)

    @precondition(lambda self: self.known)
    @rule(data=st.data(), is_drained=st.booleans())
    def drain_or_resume(self, data, is_drained):
        engine = self.any_engine(data)
        self.do(lambda: self.fleet.set_drained(engine, is_drained))

    @invariant()
    def capacity_follows_from_the_state(self):
        for engine in self.known:
            allowed = {State.UP: CAP, State.ON_TRIAL: 1}.get(engine.state, 0)
            assert engine.capacity == (0 if engine.is_drained else allowed)
            assert (engine.state is State.LEAVING) == (engine not in self.fleet.engines)

    @invariant()
    def observers_have_heard_of_every_change(self):
        assert self.as_last_told == self.summary()

    def check_at_rest(self):
        self.do(lambda: self.fleet.become([]))
        assert (self.fleet.can_serve, self.fleet.leaving) == (False, [])


TestFleet = FleetMachine.TestCase
TestFleet.settings = QUICK
