"""What transformers itself answers, from a model and a processor that no engine has touched."""

import base64
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import av
import torch
import transformers
from transformers.video_utils import load_video

from .pictures import noise


class Answer(NamedTuple):
    prompt_token_ids: list[int]
    token_ids: list[int]
    text: str


@dataclass(frozen=True)
class Clip:
    """An MP4 file of noise, in which no two frames are alike."""

    data: bytes

    @classmethod
    def of(cls, seed, frames=12, rate=4, size=(48, 32)):
        buffer = BytesIO()
        with av.open(buffer, "w", format="mp4") as container:
            stream = container.add_stream("mpeg4", rate=rate)
            stream.codec_context.width, stream.codec_context.height = size
            for number in range(frames):
                frame = av.VideoFrame.from_image(noise(1000 * seed + number, size))
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return cls(buffer.getvalue())

    def part(self):
        url = "data:video/mp4;base64," + base64.b64encode(self.data).decode()
        return {"type": "video_url", "video_url": {"url": url}}


class Reference:
    """A conversation is a list of (role, parts), and a part is a text, a picture or a clip."""

    def __init__(self, folder, device="cpu", dtype="float32", **image_options):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.network = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype
        ).to(device)
        for name, value in image_options.items():
            setattr(self.processor.image_processor, name, value)
        if hasattr(self.processor, "video_processor"):
            self.processor.video_processor.fetch_videos = _decode_with_pyav

    def answer(self, conversation, max_tokens):
        inputs = self._inputs(conversation)
        media = [part for _, parts in conversation for part in parts if not isinstance(part, str)]
        is_mixed = len({isinstance(item, Clip) for item in media}) == 2
        if is_mixed and self.network.config.model_type == "smolvlm":
            # Its processor puts images and frames under one name, and so keeps only the frames.
            alone = [self._inputs([("user", [item])]) for item in media]
            for name in ("pixel_values", "pixel_attention_mask"):
                inputs[name] = torch.cat([each[name] for each in alone], dim=1)

        prompt = inputs["input_ids"][0].tolist()
        output = self.network.generate(
            **inputs.to(self.network.device),
            do_sample=False,
            max_new_tokens=max_tokens,
            use_cache=True,
        )
        tokens = output[0, len(prompt) :].tolist()
        return Answer(prompt, tokens, self.processor.decode(tokens, skip_special_tokens=True))

    def logprobs(self, conversation, token_ids):
        """Those of the given answer's tokens, whether or not this model would have chosen them."""
        inputs = self._inputs(conversation).to(self.network.device, self.network.dtype)
        start = inputs["input_ids"].shape[1]
        output = self.network.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=len(token_ids),
            use_cache=True,
            prefix_allowed_tokens_fn=lambda _, so_far: [token_ids[len(so_far) - start]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(output.logits).log_softmax(1)[range(len(token_ids)), token_ids].cpu()

    def _inputs(self, conversation):
        def content(part):
            if isinstance(part, Clip):
                file = Path(folder, f"{id(part)}.mp4")
                file.write_bytes(part.data)
                return {"type": "video", "video": str(file)}
            kind = "text" if isinstance(part, str) else "image"
            return {"type": kind, kind: part}

        with TemporaryDirectory() as folder:
            return self.processor.apply_chat_template(
                [{"role": role, "content": [*map(content, parts)]} for role, parts in conversation],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )


def _decode_with_pyav(paths, sample_indices_fn):
    """Left alone, a processor insists on torchcodec."""
    videos = [
        load_video(path, backend="pyav", sample_indices_fn=sample_indices_fn) for path in paths
    ]
    return list(zip(*videos, strict=True))
