"""Find and verify the checkpoint of a model on the Hugging Face Hub."""

from pathlib import Path

from runtime.common.errors import UserError
from runtime.model_files import compute_checksum
from runtime.model_registry import HubModel
from runtime.process_setup import configure_environment

CHECKPOINT_NAME = "model.safetensors"


def find_checkpoint(model: HubModel, source_directory: Path | None = None) -> Path:
    """Return the verified checkpoint in `source_directory`, or else in the hub's cache, downloading it if needed."""
    path = source_directory / CHECKPOINT_NAME if source_directory else _download_checkpoint(model)
    if not path.is_file():
        raise UserError(f"{path} does not exist; the directory must hold the files of {model.repository}")
    if compute_checksum(path) != model.sha256:
        raise UserError(f"{path} is not the checkpoint of {model.repository}, whose SHA-256 is {model.sha256}")
    return path


def _download_checkpoint(model: HubModel) -> Path:
    configure_environment()
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model.repository, CHECKPOINT_NAME))
    except Exception as error:  # the errors of huggingface_hub and of its HTTP library share no base class
        raise UserError(
            f"{model.repository} could not be downloaded ({type(error).__name__}); "
            f"copy its {CHECKPOINT_NAME} into a directory on this machine, and pass that as --source"
        ) from None
