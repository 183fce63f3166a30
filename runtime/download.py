"""Download a published model."""

import logging
import sys
from pathlib import Path

import pooch
import requests

from runtime.common.errors import UserError
from runtime.model_registry import ADAPTED_EMBEDDERS, PUBLISHED_MODELS, get_download_path

DOWNLOAD_TIMEOUT_SECONDS = 30


def download_model(name: str) -> Path:
    """Return the path of the verified file. A download that fails or has the wrong checksum leaves no file."""
    if name not in PUBLISHED_MODELS:
        model_names = ", ".join([*ADAPTED_EMBEDDERS, *PUBLISHED_MODELS])
        raise UserError(f"unknown model '{name}'; these can be pulled: {model_names}")
    model = PUBLISHED_MODELS[name]
    path = get_download_path(name)
    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(), chunk_size=2**16, timeout=DOWNLOAD_TIMEOUT_SECONDS
    )
    try:
        pooch.retrieve(model.url, f"sha256:{model.sha256}", path.name, path.parent, downloader=downloader)
    except requests.RequestException as error:
        cause = error if error.response is None else f"status {error.response.status_code}"
        raise UserError(
            f"{model.url} could not be downloaded ({cause}); fetch it elsewhere and give the file"
        ) from None
    except ValueError:
        raise UserError(f"the download of {model.url} does not have the SHA-256 checksum {model.sha256}") from None
    return path
