"""Which replies with status 200 count as successes, when they come and when a job resumes."""

import json
from collections import Counter
from typing import Any, NamedTuple

from aiohttp import web

from tests.batch.jobs import jsonl, line
from tests.batch.replies import (
    choice,
    completion,
    message,
    names_sent,
    response,
    text_completion,
)
from tests.bodies import user
from tests.router.rig import CHAT

COMPLETIONS, RESPONSES, MESSAGES = "/v1/completions", "/v1/responses", "/v1/messages"
EMBEDDINGS, SPEECH, COHERE = "/v1/embeddings", "/v1/audio/speech", "/cohere/v2/chat"
HALF, WHOLE = '{"total": 1', '{"total": 12}'
SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}
AS_JSON = {"response_format": {"type": "json_object"}}
AS_JSON_RESPONSE = {"text": {"format": SCHEMA}}
OUT_OF_TOKENS = {"incomplete_details": {"reason": "max_output_tokens"}}


class Raw(NamedTuple):
    content_type: str
    body: bytes


class Case(NamedTuple):
    url: str
    reply: Any
    fields: Any = None


def call(arguments):
    return [{"type": "function", "function": {"name": "add", "arguments": arguments}}]


def cohere(text, reason):
    return {"finish_reason": reason, "message": {"content": [{"type": "text", "text": text}]}}


def sglang(text, reason):
    return {"text": text, "meta_info": {"finish_reason": {"type": reason}}}


PAGE = Raw("text/html", b"<!DOCTYPE html><title>Sign in</title>")
WHOLE_ANSWERS = {
    "chat": Case(CHAT, completion()),
    "nothing to say": Case(CHAT, completion("")),
    "a null error": Case(CHAT, completion() | {"error": None}),
    "about an abort": Case(CHAT, completion('"finish_reason": "abort"')),
    "JSON": Case(CHAT, completion(WHOLE), AS_JSON),
    "a call": Case(CHAT, completion(None, "tool_calls", tool_calls=call(WHOLE)), AS_JSON),
    "a wrong type": Case(CHAT, Raw("text/plain", json.dumps(completion()).encode())),
    "no type": Case(CHAT, Raw("application/octet-stream", json.dumps(completion()).encode())),
    "infinity": Case(CHAT, completion() | {"logprob": float("-inf")}),
    "completions": Case(COMPLETIONS, text_completion("Yes", "stop")),
    "responses": Case(RESPONSES, response(WHOLE, "completed"), AS_JSON_RESPONSE),
    "background": Case(RESPONSES, response("", "queued", output=[]), {"background": True}),
    "messages": Case(MESSAGES, message("Yes", stop_reason="end_turn")),
    "embeddings": Case(EMBEDDINGS, {"data": [{"embedding": [0.5]}]}),
    "bytes": Case(
        EMBEDDINGS, Raw("application/octet-stream", b"\0?"), {"encoding_format": "bytes"}
    ),
    "rerank": Case("/v1/rerank", [{"index": 0, "score": 1}]),
    "tokens": Case("/tokenize", {"count": 0, "tokens": []}),
    "speech": Case(SPEECH, Raw("audio/mpeg", b"\xff\xfb")),
}
AT_THE_LIMIT = {
    "long chat": Case(CHAT, completion("It is", "length"), {"response_format": {"type": "text"}}),
    "long completions": Case(COMPLETIONS, text_completion("It is", "length")),
    "long responses": Case(RESPONSES, response("It is", "incomplete", **OUT_OF_TOKENS)),
    "long messages": Case(MESSAGES, message("It is", stop_reason="max_tokens")),
    "JSON that just fits": Case(CHAT, completion(f"{WHOLE}\n", "length"), AS_JSON),
    "a one-token label": Case(
        CHAT, completion("A", "length"), {"structured_outputs": {"choice": ["A", "B"]}}
    ),
}
CUT_OFF = {
    "cut chat": Case(CHAT, completion(HALF, "length"), AS_JSON),
    "cut in thought": Case(CHAT, completion(None, "length", reasoning="Well"), AS_JSON),
    "cut number": Case(CHAT, completion("12", "length"), {"response_format": SCHEMA}),
    "cut as it repeats": Case(CHAT, completion(HALF, "repetition"), AS_JSON),
    "cut second choice": Case(CHAT, {"choices": [choice(WHOLE), choice(HALF, "length")]}, AS_JSON),
    "cut structured": Case(CHAT, completion(HALF, "length"), {"structured_outputs": {"json": {}}}),
    "cut call": Case(CHAT, completion(None, "length", tool_calls=call(HALF))),
    "cut forced call": Case(CHAT, completion("", "length"), {"tool_choice": "required"}),
    "cut completions": Case(COMPLETIONS, text_completion(HALF, "length"), AS_JSON),
    "cut responses": Case(
        RESPONSES, response(HALF, "incomplete", **OUT_OF_TOKENS), AS_JSON_RESPONSE
    ),
    "cut messages": Case(
        MESSAGES, message(HALF, stop_reason="max_tokens"), {"output_config": {"format": SCHEMA}}
    ),
    "cut Cohere": Case(COHERE, cohere(HALF, "MAX_TOKENS"), AS_JSON),
    "cut SGLang": Case(
        "/generate", sglang(HALF, "length"), {"sampling_params": {"json_schema": "{}"}}
    ),
    "cut llama.cpp": Case(
        "/completion", {"content": HALF, "stop_type": "limit"}, {"json_schema": {}}
    ),
}
ABORTED = {
    "aborted chat": Case(CHAT, completion("It is", "abort")),
    "aborted second choice": Case(CHAT, {"choices": [choice("A", "length"), choice("B", "abort")]}),
    "aborted completions": Case(COMPLETIONS, text_completion("It is", "abort")),
    "aborted responses": Case(RESPONSES, response("It is", "cancelled")),
    "aborted responses JSON": Case(RESPONSES, response(HALF, "completed"), AS_JSON_RESPONSE),
    "aborted messages": Case(MESSAGES, message("It is")),
    "aborted Cohere": Case(COHERE, cohere("It is", "ERROR")),
    "aborted SGLang": Case("/generate", [sglang("Yes", "stop"), sglang("It is", "abort")]),
    "aborted invocation": Case("/invocations", completion("It is", "abort")),
}
ERRORS = {
    "an error": Case(CHAT, {"error": {"message": "It broke", "code": 500}}),
    "an error as text": Case("/tokenize", {"error": "It broke"}),
    "a flat error": Case("/tokenize", {"object": "error", "message": "It broke"}),
    "a failed response": Case(RESPONSES, response("It", "failed", error={"message": "It broke"})),
    "an error for a sound": Case(SPEECH, {"error": {"message": "It broke"}}),
}
NO_ANSWERS = {
    "a page": Case(CHAT, PAGE),
    "a page for a sound": Case(SPEECH, PAGE),
    "empty": Case(CHAT, Raw("application/json", b"")),
    "an empty sound": Case(SPEECH, Raw("audio/mpeg", b"")),
    "plain text": Case("/tokenize", Raw("text/plain", b"OK")),
    "half a body": Case(CHAT, Raw("application/json", b'{"choices": [{"mess')),
    "null": Case("/tokenize", None),
    "other JSON": Case(CHAT, {"detail": "Sign in"}),
    "no choices": Case(CHAT, {"choices": []}),
    "a null choice": Case(CHAT, {"choices": [None]}),
    "no output": Case(RESPONSES, {"status": "ok"}),
    "not yet": Case(RESPONSES, response("", "in_progress")),
    "no content": Case(MESSAGES, {"status": "ok"}),
    "no embeddings": Case(EMBEDDINGS, {"data": []}),
}
SUCCESSES = WHOLE_ANSWERS | AT_THE_LIMIT
SENT_AGAIN = ABORTED | ERRORS | NO_ANSWERS
CASES = SUCCESSES | CUT_OFF | SENT_AGAIN
CODES = (
    dict.fromkeys(SUCCESSES)
    | dict.fromkeys(CUT_OFF, "json_cut_off")
    | dict.fromkeys(ABORTED, "aborted")
    | dict.fromkeys(ERRORS, "engine_error")
    | dict.fromkeys(NO_ANSWERS, "invalid_response")
)


def lines_of(cases):
    for name, case in cases.items():
        yield line(name, {"model": "m", "name": name, **(case.fields or {})}, case.url)


def answer_with(engine, reply_to):
    async def answer(request):
        reply = reply_to(json.loads(engine.received[-1].body)["name"])
        if isinstance(reply, Raw):
            return web.Response(body=reply.body, content_type=reply.content_type)
        return web.json_response(reply)

    engine.answer = answer


def codes_in(folder):
    return {name: each["error"] and each["error"]["code"] for name, each in folder.results.items()}


async def test_only_whole_answers_succeed_now_or_in_an_earlier_releases_output(rig, folder):
    [engine] = (await rig.start(1)).engines
    answer_with(engine, lambda name: CASES[name].reply)
    folder.write(lines_of(CASES))
    counts = f"{len(SUCCESSES)} lines succeeded and {len(CASES) - len(SUCCESSES)} failed"
    at_the_limit = f"{len(AT_THE_LIMIT)} of the successes stopped at a token limit"
    run = await folder.run()
    assert codes_in(folder) == CODES
    assert (run.status, counts in run.said, at_the_limit in run.said) == (1, True, True)
    tries = dict.fromkeys(CASES, 1) | dict.fromkeys(SENT_AGAIN, 3)
    assert Counter(names_sent(engine)) == tries
    results = folder.results
    assert all(results[name]["response"]["body"] == CUT_OFF[name].reply for name in CUT_OFF)
    assert {results[name]["error"]["message"] for name in ERRORS} == {"It broke"}
    assert results["a wrong type"]["response"]["body"] == completion()

    # Earlier releases wrote these same lines, but with no error for any status 200.
    folder.output.write_bytes(jsonl(each | {"error": None} for each in results.values()))
    engine.received.clear()
    run = await folder.run()
    assert (codes_in(folder), set(names_sent(engine))) == (CODES, CASES.keys() - SUCCESSES)
    assert (run.status, counts in run.said, at_the_limit in run.said) == (1, True, True)
    assert f"{len(CASES) - len(SUCCESSES)} lines that an earlier run took for" in run.said


async def test_a_line_succeeds_if_a_later_try_is_whole(rig, folder):
    [engine] = (await rig.start(1)).engines
    replies = iter([completion("It is", "abort"), PAGE, completion()])
    answer_with(engine, lambda _: next(replies))
    folder.write([line("a")])
    assert (await folder.run_in_process()).succeeded == 1
    assert folder.results["a"]["response"]["body"] == completion()


async def test_cut_off_json_stops_no_job_and_is_sent_again_once_its_line_is_edited(rig, folder):
    [engine] = (await rig.start(1)).engines
    answer_with(engine, lambda _: completion(HALF, "length"))
    folder.write(lines_of({f"n{n}": Case(CHAT, None, AS_JSON) for n in range(100)}))
    assert (await folder.run_in_process()).errors == {"json_cut_off": 100}

    answer_with(engine, lambda _: completion(WHOLE))
    longer = AS_JSON | {"max_tokens": 99}
    folder.write(lines_of({f"n{n}": Case(CHAT, None, longer) for n in range(100)}))
    assert ((await folder.run()).status, len(engine.received)) == (0, 200)


async def test_silence_is_a_transcript_but_a_web_page_is_not(rig, folder):
    async def answer(request):
        is_silence = b"silence" in engine.received[-1].body
        return web.Response(text="" if is_silence else PAGE.body.decode())

    [engine] = (await rig.start(1)).engines
    engine.answer = answer
    sound = {"file_url": "data:audio/wav;base64,AAAA", "response_format": "text"}
    url = "/v1/audio/transcriptions"
    folder.write(line(name, sound | {"prompt": name}, url) for name in ("silence", "page"))
    await folder.run_in_process()
    assert codes_in(folder) == {"silence": None, "page": "invalid_response"}


async def test_an_output_of_release_0_3_resumes(rig, folder):
    await rig.start(1)
    (folder.path / "a.png").write_bytes(b"a picture")
    picture = {"type": "image_url", "image_url": {"url": "a.png"}}
    folder.write([line("a", {"messages": [user(picture)]}), line("b")])
    reply = {"status_code": 200, "request_id": "1", "body": completion("From before")}
    stored = {
        "id": "batch_req_d24bb17c10357b920",
        "custom_id": "a",
        "response": reply,
        "error": None,
    }
    folder.output.write_bytes(jsonl([stored]))
    assert (await folder.run()).status == 0
    assert (folder.results["a"], names_sent(*rig.engines)) == (stored, ["b"])
