"""The parts of the step loop that need no model."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from limpet.engine.generation.jobs import Encoding, Sequence
from limpet.engine.generation.sampling import Sampler
from limpet.engine.generation.scheduler import MAX_RUNNING, STEPS_BETWEEN_ENCODINGS, Scheduler
from limpet.engine.generation.text import Detokenizer, StopStrings
from limpet.engine.records import SamplingParams

from .tiny_model import byte_tokenizer

TOKENIZER = byte_tokenizer()
seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.text().map(TOKENIZER.encode) | st.lists(st.integers(0, len(TOKENIZER) - 1)))
def test_pieces_add_up_to_the_whole_decoding(token_ids):
    def decode(ids):
        return TOKENIZER.decode(ids, skip_special_tokens=True)

    detokenizer = Detokenizer(decode)
    assert "".join(map(detokenizer.add, token_ids)) + detokenizer.rest() == decode(token_ids)


@seeded
@given(st.lists(st.text("abc", max_size=3), min_size=1), st.text("abc", min_size=1, max_size=4))
def test_text_ends_before_a_stop_string_however_it_is_split(pieces, stop):
    stops, sent = StopStrings([stop]), ""
    for count, piece in enumerate(pieces, 1):
        sent += stops.add(piece, is_last=count == len(pieces))
        if stops.found:
            break
    before, found, _ = "".join(pieces).partition(stop)
    assert (sent, stops.found) == (before, bool(found))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.2, 0.5, 0.3]),
        ({"temperature": 0.5}, [0.04, 0.25, 0.09]),
        ({"top_p": 0.6}, [0, 0.5, 0.3]),
    ],
)
def test_tokens_are_drawn_in_proportion(options, weights):
    sampler = Sampler(SamplingParams(seed=0, **options), torch.device("cpu"))
    logits = torch.tensor([0.2, 0.5, 0.3]).log()
    counts = Counter(sampler.pick(logits) for _ in range(3000))
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[token] / 3000 for token in range(3)] == pytest.approx(expected, abs=0.03)


async def test_a_burst_waits_for_a_free_place():
    scheduler = Scheduler()
    sequences = [Sequence(None, None) for _ in range(MAX_RUNNING + 1)]
    for sequence in sequences:
        scheduler.add(sequence)
    assert [scheduler.next_step().prefill for _ in sequences] == [*sequences[:-1], None]

    sequences[0].channel.close()
    step = scheduler.next_step()
    assert (step.prefill, step.decode) == (sequences[-1], tuple(sequences[1:-1]))


async def test_streams_and_images_both_advance():
    scheduler = Scheduler()
    stream, images = Sequence(None, None), [Encoding(None) for _ in range(2)]
    for job in [*images, stream]:
        scheduler.add(job)
    encoded = [scheduler.next_step().encode for _ in range(STEPS_BETWEEN_ENCODINGS)]
    assert encoded == [None] * (STEPS_BETWEEN_ENCODINGS - 1) + [images[0]]

    stream.channel.close()
    assert scheduler.next_step().encode is images[1]
    assert scheduler.next_step() is None
