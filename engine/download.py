"""Gets a model's files onto this machine. Importing this does not import torch."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError

from .errors import StartupError, one_line

_NEEDED = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
# Subfolders hold exports for other runtimes, often several times the size of the model.
_UNNEEDED = ["*/*", "consolidated*"]


def download(model: str) -> None:
    """Fetch whatever the cache lacks of `model`, showing progress. A folder needs nothing."""
    model_folder(model)


def model_folder(model: str) -> Path:
    """The folder that holds `model`, downloaded first if need be.

    The hub client locks each file, so several engines may call this on one cache at once.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if model.startswith(("/", ".", "~")):
        raise StartupError(f"cannot load model {model}: no such folder")
    try:
        return Path(snapshot_download(model, allow_patterns=_NEEDED, ignore_patterns=_UNNEEDED))
    except Exception as error:
        raise StartupError(f"cannot load model {model}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    match error:
        case GatedRepoError():
            return "it is gated; accept its licence on the hub and set HF_TOKEN"
        case RepositoryNotFoundError():
            return "no such folder, and no such model on the hub (a private one needs HF_TOKEN)"
        case LocalEntryNotFoundError():
            return "it is not in the local cache, and the hub did not supply it: " + one_line(error)
    return one_line(error)
