"""How fast a simulated vLLM is, and how much its caches hold."""

from dataclasses import dataclass, replace
from typing import Self

# The fields that are times: those of the device that runs the model, and those of the API server.
GPU_TIMES = ("step", "admit", "look_up", "prefill", "attention", "encode", "generate", "context")
CPU_TIMES = (
    *("request", "tokenize"),
    *("decode_image", "decode_video", "preprocess_image", "preprocess_video"),
)


@dataclass(frozen=True)
class EngineProfile:
    """Times are in seconds. The defaults are an estimate for a 7B model on one large GPU.

    The API server's defaults are what vLLM 0.32 took on a CPU, since a GPU does not shorten them:
    30 ms for a 1080p screenshot, and 2.5 s for half a minute of 720p.
    """

    step: float = 10e-3  # whatever the step computes
    admit: float = 0  # for each request
    look_up: float = 0  # for each token of a prompt, to find its blocks in the prefix cache
    prefill: float = 50e-6  # for each token of a prompt that is not cached
    attention: float = 0  # for each such token, times the tokens before it
    encode: float = 20e-6  # for each token that comes out of the vision encoder
    generate: float = 50e-6  # for each running answer, in each step
    context: float = 0.02e-6  # for each token behind those answers, in each step

    request: float = 0
    tokenize: float = 0  # for each token of a prompt, cached or not
    # For each file that is sent whole, by the size that it has before the processor scales it.
    decode_image: float = 12e-6
    decode_video: float = 150e-6
    # For each token of a file that the processor cache lacks.
    preprocess_image: float = 0
    preprocess_video: float = 0

    kv_tokens: int = 720_000
    encoder_tokens: int = 16_384
    processor_tokens: int = 400_000  # which is about 4 GiB of pixels
    shares_core: bool = False  # The model runs on the API server's one core, as on a small CPU.

    def faster(self, speed: float) -> Self:
        times = {name: getattr(self, name) / speed for name in (*GPU_TIMES, *CPU_TIMES)}
        return replace(self, **times)


ESTIMATE = EngineProfile()
