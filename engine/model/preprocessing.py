"""From a picture to the vision encoder's input."""

from PIL import Image

from ..errors import MediaError, one_line
from ..records import PreparedMedia
from .loading import LoadedModel


def prepare_image(model: LoadedModel, key: bytes, image: Image.Image) -> PreparedMedia:
    """Process an image alone, so that the result is the same in whatever request it comes."""
    try:
        output = model.processor(
            images=[image],
            text=model.processor.image_token,
            return_text_replacement_offsets=True,
            return_tensors="pt",
            **model.processor_kwargs,
        )
    except ValueError as error:
        raise MediaError(f"the model cannot take this image ({one_line(error)})") from error
    [[placeholder]] = output["text_replacement_offsets"]
    inputs = {name: output[name] for name in model.family.encoder_inputs if name in output}
    return PreparedMedia(key, "image", placeholder["replacement"], inputs)
