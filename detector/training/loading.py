"""Training batches from worker processes, since threads cannot augment as fast as a GPU trains."""

import itertools
import math
import mmap
import multiprocessing
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np

from detector.training.crop_sampler import CropConfig, DetectionBatchSampler, sample_crop_config
from detector.training.losses import pad_boxes
from runtime.common.errors import UserError
from runtime.common.types import FloatArray, Image

MAX_BOXES_PER_CROP = 48


@dataclass(frozen=True)
class _WorkerState:
    """The state that the workers inherit. Each pending batch is written into an element of the shared `buffers`."""

    sampler: DetectionBatchSampler
    crop_configs: Sequence[CropConfig]
    seed: int
    buffers: list[mmap.mmap]

    def get_images(self, step: int, config: CropConfig) -> Image:
        return np.ndarray(config.batch_shape, np.uint8, self.buffers[step % len(self.buffers)])


_worker_state: _WorkerState


def load_batches(
    sampler: DetectionBatchSampler, crop_configs: Sequence[CropConfig], seed: int, worker_count: int
) -> Generator[tuple[Image, FloatArray], None, None]:
    """Yield NHWC uint8 images and their boxes, as `pad_boxes` returns them, indefinitely.

    The images are a view of a shared buffer, and are valid only until the next batch is requested.
    """
    if "fork" not in multiprocessing.get_all_start_methods():
        raise UserError("`max_seconds` needs worker processes started by fork, which this system lacks")
    sampler.preload_images()
    byte_count = max(math.prod(config.batch_shape) for config in crop_configs)
    state = _WorkerState(sampler, crop_configs, seed, [mmap.mmap(-1, byte_count) for _ in range(3 * worker_count)])
    pending: deque[tuple[int, Future[tuple[CropConfig, FloatArray]]]] = deque()
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)  # OpenCV's thread pool does not survive a fork
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _initialize_worker, (state,))
    try:
        for step in itertools.count():
            pending.append((step, pool.submit(_write_batch, step)))
            if len(pending) == len(state.buffers):
                oldest_step, future = pending.popleft()
                config, boxes = future.result()
                yield state.get_images(oldest_step, config), boxes
    finally:
        pool.shutdown(cancel_futures=True)
        cv2.setNumThreads(thread_count)


def _initialize_worker(state: _WorkerState) -> None:
    global _worker_state
    _worker_state = state


def _write_batch(step: int) -> tuple[CropConfig, FloatArray]:
    state = _worker_state
    generator = np.random.default_rng([state.seed, step])
    config = sample_crop_config(state.crop_configs, generator)
    _, targets = state.sampler.sample_batch(config, generator, state.get_images(step, config))
    return config, pad_boxes(targets, config.batch_size, MAX_BOXES_PER_CROP)
