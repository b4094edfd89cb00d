"""What a check saw. The verdicts are a function of these records alone."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Sample:
    """One request for a single token. The counts are the engine's own."""

    seconds: float
    prompt_tokens: int
    cached_tokens: int | None = None
    engine: str | None = None  # this and the reason come from a router's headers
    reason: str | None = None


@dataclass(frozen=True)
class AtOnce:
    """A few pictures, each sent three times in a row. A list has one sample for each picture."""

    new_image: list[Sample]
    same_request: list[Sample]
    new_question: list[Sample]


@dataclass(frozen=True)
class BothWays:
    """Repeats of one request, sent with its picture and then with only the picture's name."""

    whole: list[Sample]
    by_name: list[Sample]


@dataclass(frozen=True)
class Later:
    """Repeats that were sent after other images. Each sample had a picture of its own."""

    other_images: int
    other_tokens: int
    was_cut_short: bool
    quickest_other: Sample
    fixed_words: int
    same_request: list[Sample]
    new_question: list[Sample]
    after_fixed_text: list[Sample]  # a new question, with `fixed_words` between it and the image


@dataclass
class EngineRecord:
    """All that was learnt of one engine. None stands for what it did not tell."""

    name: str
    server: str  # the name without the rank
    ranks_given: int | None = None
    ranks_found: int | None = None
    model: str | None = None
    is_left_out: bool = False  # it does not serve the model that the user named
    owner: str | None = None  # `owned_by` in the model's card, such as `vllm`
    weights: str | None = None  # `root` in that card
    max_model_len: int | None = None
    version: str | None = None
    prefix_caching: bool | None = None
    block_size: int | None = None
    cache_hits: dict[str, int] = field(default_factory=dict)  # its counters' rise over `at_once`
    at_once: AtOnce | None = None
    later: Later | None = None
    both_ways: BothWays | None = None
    repeats_went_by_name: bool = False  # A router left the picture out of the other repeats.
    why_no_names: str | None = None  # why a router must send this vLLM engine every image whole
    failure: str | None = None  # why its check ended early

    @property
    def new_images(self) -> list[Sample]:
        """A busy spell can slow all of the first few, and make every repeat look like a saving."""
        first = self.at_once.new_image if self.at_once else []
        return [*first, self.later.quickest_other] if self.later else first

    @property
    def hides_ranks(self) -> bool:
        """Whether the server chose a rank for each request, so that repeats were scattered."""
        return self.ranks_given is None and (self.ranks_found or 1) > 1


@dataclass(frozen=True)
class Routing:
    """Where a router sent repeats that only their picture tied together."""

    policy: str
    engines: int  # those that serve the model
    visits: list[list[Sample]]  # for each picture


@dataclass(frozen=True)
class Measurements:
    """The whole of one check."""

    engines: list[EngineRecord]
    routing: Routing | None = None
    through_router: bool = False
    sends_other_images: bool = True
    has_admin_key: bool = False
    lacks_client_key: bool = False
