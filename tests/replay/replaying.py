"""Inputs for `limpet replay`, and a way to run it."""

import json
import random
from dataclasses import dataclass

from click.testing import CliRunner

from limpet.cli.main import limpet
from tests.bodies import chat, encode, image

# Stored logs must always open, so never change this line.
FORMAT_1 = (
    b'{"limpet_log":1,"time":1798192574.123,"id":"5f1c","route":"/v1/chat/completions",'
    b'"model":"m","media":["00c0ffee00c0ffee","fedcba9876543210"],"engine":"gpu-0",'
    b'"reason":"home","status":200,"queued_seconds":0.25,"first_byte_seconds":0.5,'
    b'"seconds":1.5,"keys":{"opening_text":"0123456789abcdef"},'
    b'"opening_media":["00c0ffee00c0ffee"]}'
)


@dataclass
class Replayed:
    out: str
    errors: list
    figures: dict

    def rate(self, policy):
        return self.figures["hit_rates"][0][policy]


def replay_in(folder, *inputs, flags=""):
    """Each input is a file's bytes, or a list of its lines."""
    files = [folder / f"input-{number}" for number in range(len(inputs))]
    for file, content in zip(files, inputs, strict=True):
        file.write_bytes(content if isinstance(content, bytes) else jsonl(content))
    results = folder / "results.json"
    arguments = ["replay", *map(str, files), "--json-file", str(results), *flags.split()]
    ran = CliRunner().invoke(limpet, arguments, catch_exceptions=False)
    assert ran.exit_code == 0, ran.stderr
    return Replayed(ran.stdout, ran.stderr.splitlines(), json.loads(results.read_text()))


def jsonl(lines):
    return b"".join((line if isinstance(line, bytes) else encode(line)) + b"\n" for line in lines)


def array(items, **style):
    return json.dumps(list(items), **style).encode()


def pages(requests=600, distinct=100, **fields):
    seeds = random.Random(0).choices(range(distinct), k=requests)
    return [chat(image(seed), **fields) for seed in seeds]


def logged(key, time, seconds=0.5, **fields):
    plain = {"keys": {}, "opening_media": None, "queued_seconds": 0, "media": [f"{key:016x}"]}
    return json.loads(FORMAT_1) | plain | {"time": time, "seconds": seconds} | fields
