"""Answers obey a schema, although the model's weights are random."""

import json
from typing import Annotated, Literal

import openai
import pytest
from pydantic import BaseModel, Field

from limpet.engine.generation.grammar import MAX_SCHEMA_OBJECTS

from .pictures import noise, user


class Line(BaseModel):
    item: str = Field(max_length=4)
    count: int = Field(ge=1, le=99)


class Receipt(BaseModel):
    number: Annotated[str, Field(pattern=r"^[A-Z]{2}-[0-9]{3}$")]
    currency: Literal["€", "yen"]
    paid: bool | None
    lines: list[Line] = Field(min_length=1, max_length=2)


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def chain(links, wrap=lambda reference: reference):
    steps = {str(i): wrap({"$ref": f"#/$defs/{i + 1}"}) for i in range(links)}
    return {"$ref": "#/$defs/0", "$defs": steps | {str(links): {"type": "null"}}}


def nest(schema, depth):
    return nest({"items": schema}, depth - 1) if depth else schema


def biased(engine, characters, bias):
    return dict.fromkeys(engine.model.processor.tokenizer.encode(characters), bias)


async def test_the_sdk_parses_every_answer(engine):
    reply = await engine.sdk.chat.completions.parse(
        model=engine.name,
        messages=[user(noise(1))],
        response_format=Receipt,
        n=4,
        seed=0,
        logit_bias=biased(engine, " \t\n", -100),
    )
    receipts = [choice.message.parsed for choice in reply.choices]
    assert len({receipt.number for receipt in receipts}) > 1
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}


async def test_json_object_ends_although_the_model_wants_only_white_space(engine):
    bias = biased(engine, "\n", 100) | biased(engine, "}", 50)
    text = await engine.say(
        user("Hi"), response_format={"type": "json_object"}, logit_bias=bias, max_tokens=100
    )
    assert json.loads(text) == {}


@pytest.mark.parametrize("options", [{}, {"ignore_eos": True}, {"min_tokens": 10}])
async def test_a_complete_value_ends_the_answer(engine, options):
    schema = {"type": "integer", "minimum": 1, "maximum": 500}
    [end] = engine.model.end_token_ids
    reply = await engine.chat(
        user("Hi"), response_format=held_to(schema), logit_bias={end: 100}, extra_body=options
    )
    assert 1 <= json.loads(reply.choices[0].message.content) <= 500
    assert reply.choices[0].finish_reason == "stop"


async def test_the_deepest_schemas_that_are_allowed_compile(engine):
    plain = chain(MAX_SCHEMA_OBJECTS - 3)
    nested = chain(MAX_SCHEMA_OBJECTS // 51, lambda reference: nest(reference, 50))
    for schema in (plain, nested):
        assert await engine.say(user("Hi"), response_format=held_to(schema), max_tokens=4)


async def test_a_bad_schema_is_named_before_any_image_is_encoded(engine):
    unique = {"type": "array", "uniqueItems": True}
    for schema, cause in [
        ({"type": "colour"}, "colour"),
        (unique, "uniqueItems"),
        (unique | {"x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "use anyOf"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"maximum": float("inf")}, "schema cannot be used"),
        ({"const": "x" * 200_000}, "131,072 characters"),
        ({"enum": list(range(20_000))}, "10,000 values"),
        (chain(3000), "1,000 objects"),
        (nest({}, 150), "recursion"),
    ]:
        body = {"messages": [user(noise(1))], "response_format": held_to(schema)}
        async with engine.http.post("/v1/chat/completions", json=body) as response:
            assert response.status == 400
            error = (await response.json())["error"]
        assert (cause in error["message"], error["code"]) == (True, "invalid_schema"), error
    assert await engine.metric("mm_cache_queries_total") == 0


async def test_a_schema_that_nothing_satisfies_is_refused(engine):
    with pytest.raises(openai.BadRequestError, match="no text satisfies"):
        await engine.chat(user("Hi"), response_format=held_to({"$ref": "#"}))
