"""Where each name of an earlier release is now. A name has one entry, however often it moves.

Paths are below `limpet`. `tests/test_released_names.py` fails for a name that is missing here.
"""

# For each old module: its names that moved, as `new.module:NewName`, or `new.module` if the name is
# the same. `*` is where to look for any other name.
MOVED: dict[str, dict[str, str]] = {
    "bench.placement.simulation": {
        "EngineView": "bench.simulation.routers",
        "SimulatedRouter": "simulated_router",
    },
    "bench.replay.findings": {"list_assumptions": "bench.replay.assumptions"},
    "engine.generation.picks": {
        "Pick": "engine.generation.sampler_output:SampledToken",
        "read_picks": "engine.generation.sampler_output:read_sampled_tokens",
    },
    "engine.generation.records": {"*": "engine.records", "AnswerError": "engine.errors"},
    "engine.generation.steering": {
        "*": "engine.generation.logits_processor",
        "Steering": "engine.generation.logits_processor:LogitsProcessor",
    },
    "engine.generation.tensors": {"*": "engine.model.tensors"},
    "engine.generation.text": {"*": "engine.generation.detokenizer"},
    "engine.media.videos": {
        "MAX_DECODED_PIXELS": "engine.media.frames.limits",
        "MAX_FRAME_PIXELS": "engine.media.frames.limits",
        "MAX_FRAMES": "engine.media.frames.limits",
        "MAX_SAMPLED_PIXELS": "engine.media.frames.limits",
    },
    "engine.model.attention": {"to_device": "engine.model.tensors"},
    "engine.model.preprocessing": {"DEFAULT_FPS": "engine.model.frame_sampling"},
    "engine.prompting": {
        "*": "engine.input_processor",
        "PromptMaker": "engine.input_processor:InputProcessor",
    },
    "router.clients.cors": {"*": "router.http.cors"},
    "router.clients.intake": {
        "*": "router.clients.body_reader",
        "Intake": "router.clients.body_reader:BodyReader",
    },
    "router.clients.keys": {"KEY_HEADERS": "router.http.headers"},
    "router.clients.routes": {"*": "router.http.routes"},
    "router.config_file": {"*": "router.config.file"},
    "router.errors": {"Refusal": "router.http.errors", "SettingsError": "router.config.errors"},
    "router.exchange": {"*": "router.forwarding.exchange"},
    "router.fleet.address": {"*": "router.config.address"},
    "router.fleet.followers": {"Followers": "router.fleet.supervisor:Supervisor"},
    "router.fleet.roster": {"*": "router.fleet.fleet"},
    "router.forwarding.events": {"*": "router.http.sse"},
    "router.forwarding.headers": {"SESSION_ID": "router.http.headers"},
    "router.forwarding.pool": {"*": "router.upstream.pool"},
    "router.forwarding.upstream": {"*": "router.upstream.call"},
    "router.front_desk": {"FrontDesk": "adapters"},
    "router.media.clues": {
        "Clues": "router.media.hints:RoutingHints",
        "read_clues": "router.media.hints:read_hints",
    },
    "router.operations.cache_monitor": {
        "CacheMonitor": "adapters",
        "Tally": "router.operations.cache_stats:CacheStats",
    },
    "router.operations.recent": {
        "*": "router.operations.sliding_counter",
        "Recent": "router.operations.sliding_counter:SlidingCounter",
    },
    "router.placement.history": {
        "History": "count_placement",
        "Sighting": "router.placement.history:ImageRecord",
    },
    "router.placement.sticky": {"StickyPlan": "count_placement"},
    "router.process": {"*": "router.server.process"},
    "router.settings": {"*": "router.config.settings"},
    "router.tls": {"*": "router.config.tls"},
}

# For each module of today: its classes whose methods, attributes or arguments have new names.
RENAMED: dict[str, dict[str, dict[str, str]]] = {
    "bench.placement.workload": {"Step": {"clues": "hints"}},
    "bench.replay.records": {"Request": {"clues": "hints"}},
    "router.fleet.engine": {
        "Engine": {"strikes": "record.strikes", "last_success": "record.last_success"}
    },
    "router.fleet.supervisor": {"Supervisor": {"follow": "run_for"}},
    "router.forwarding.delivery": {"Delivery": {"metrics": "observer"}},
    "router.forwarding.exchange": {"Exchange": {"clues": "hints"}},
    "router.forwarding.proxy": {"Proxy": {"intake": "body_reader", "metrics": "observer"}},
    "router.operations.access_log": {"AccessLog": {"record": "on_finish"}},
    "router.operations.cache_stats": {"FleetCacheStats": {"tallies": "stats"}},
    "router.operations.metrics": {"Metrics": {"count": "on_finish"}},
    "router.placement.sticky": {"Sticky": {"clues": "hints"}},
    "simulated_router": {"SimulatedRouter": {"clues": "hints"}},
}
