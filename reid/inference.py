"""Compute L2-normalized embeddings of person crops."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from reid.spec import DEFAULT_HEIGHT, DEFAULT_WIDTH, REID_SPEC
from runtime.backends.base import DEFAULT_THREAD_CONFIG, ThreadConfig, run_in_batches, warm_up_backend
from runtime.backends.loader import load_backend
from runtime.common.embeddings import l2_normalize
from runtime.common.errors import UserError
from runtime.common.images import read_image, resize_image
from runtime.common.progress import show_progress
from runtime.common.types import FloatArray, Image
from runtime.device import DeviceChoice

BATCH_SIZE = 32


class Embedder:
    """A re-identification model on any back end. `height` and `width` are its input size in pixels."""

    def __init__(
        self, model: str, device: DeviceChoice = "auto", thread_config: ThreadConfig = DEFAULT_THREAD_CONFIG
    ) -> None:
        """Load `model`, which is a name or a path."""
        self.backend, self.weights = load_backend(REID_SPEC, model, device, thread_config)
        self.height = self.backend.input_shape[2] or DEFAULT_HEIGHT
        self.width = self.backend.input_shape[3] or DEFAULT_WIDTH
        output = warm_up_backend(self.backend, self.weights, self.height, self.width)
        if output.ndim != 2:
            raise UserError(f"{model} is no embedder: its output has shape {output.shape}, not crops x dimensions")
        self.dimensions: int = output.shape[1]

    def embed(self, crops: Sequence[Image], use_flip_tta: bool = True) -> FloatArray:
        """Return (len(crops), dimensions) L2-normalized embeddings of RGB `crops` of any size.

        If both `use_flip_tta` and the card's `flip_tta` are set, the output for each horizontally flipped crop is
        added before normalization. Callers that average many crops of a person disable it, which halves the cost.
        """
        if not crops:
            return np.empty((0, self.dimensions), np.float32)
        inputs = [resize_image(crop, self.width, self.height) for crop in crops]
        if not (use_flip_tta and self.weights.card.flip_tta):
            return l2_normalize(run_in_batches(self.backend, inputs, BATCH_SIZE))
        flipped_inputs = [cv2.flip(crop, 1) for crop in inputs]
        outputs = run_in_batches(self.backend, inputs + flipped_inputs, BATCH_SIZE)
        return l2_normalize(outputs[: len(crops)] + outputs[len(crops) :])

    def embed_files(self, paths: Sequence[Path]) -> FloatArray:
        """Return the embeddings of the image files at `paths`, decoding a single batch at a time."""
        embeddings = np.empty((len(paths), self.dimensions), np.float32)
        with show_progress("Embedding", len(paths)) as advance:
            for start in range(0, len(paths), BATCH_SIZE):
                crops = [read_image(path) for path in paths[start : start + BATCH_SIZE]]
                embeddings[start : start + BATCH_SIZE] = self.embed(crops)
                advance(len(crops))
        return embeddings
