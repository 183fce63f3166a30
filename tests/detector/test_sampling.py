"""Augmentation, the batch sampler and the multiprocess loader."""

import itertools
from contextlib import closing
from pathlib import Path

import numpy as np

from detector.training.annotations import DetectionDatasetConfig
from detector.training.augmentation import rotate_image, simulate_low_light
from detector.training.crop_sampler import CropConfig, DetectionBatchSampler, sample_crop_config
from detector.training.loading import MAX_BOXES_PER_CROP, load_batches
from detector.training.losses import pad_boxes
from runtime.common.images import crop_image, write_image


def write_rectangle_dataset():
    """Write a black image with a white rectangle that is labeled as a person, and a label of another class."""
    image = np.zeros((300, 400, 3), np.uint8)
    image[60:240, 100:160] = 255
    write_image(Path("images/a.jpg"), image)
    Path("labels").mkdir()
    Path("labels/a.txt").write_bytes(b"0 0.325 0.5 0.15 0.6\r\n7 0.8 0.5 0.1 0.5\r\n")
    return DetectionDatasetConfig(image_directory=Path("images"), label_path=Path("labels"))


def test_augmented_boxes_stay_aligned_with_person():
    sampler = DetectionBatchSampler([write_rectangle_dataset()])
    config = CropConfig(sampling_weight=1, batch_size=40, side=128, min_person_height=60, max_person_height=200)
    images, targets = sampler.sample_batch(config, np.random.default_rng(0))
    assert len(targets) > 30
    for image_index, *box in targets:
        brightness = crop_image(images[int(image_index)], box).mean(2)
        assert np.mean(brightness > 0.8 * brightness.max()) > 0.7
        assert brightness.max() > 120


def test_rotated_box_bounds_rotated_ellipse():
    y, x = np.indices((160, 200))
    image = np.zeros((160, 200, 3), np.uint8)
    image[((x - 80) / 15) ** 2 + ((y - 70) / 40) ** 2 < 1] = 255
    for seed in range(30):
        rotated, boxes = rotate_image(image, np.array([[65.0, 30, 95, 110]]), np.random.default_rng(seed))
        y, x = (rotated[..., 0] > 200).nonzero()
        np.testing.assert_allclose(boxes[0], [x.min(), y.min(), x.max(), y.max()], atol=2.5)


def test_low_light_adds_noise_and_randomly_removes_color():
    image = np.full((32, 32, 3), (200, 100, 50), np.uint8)
    outputs = [simulate_low_light(image, np.random.default_rng(seed)) for seed in range(20)]
    assert all(output[..., 0].std() > 0.5 for output in outputs)
    monochrome_count = sum(not np.ptp(output, axis=2).any() for output in outputs)
    assert 0 < monochrome_count < len(outputs)


def test_worker_processes_yield_seeded_batches_in_order():
    sampler = DetectionBatchSampler([write_rectangle_dataset()], rotation_probability=0.5, low_light_probability=0.5)
    config = CropConfig(sampling_weight=1, batch_size=2, side=64, min_person_height=30, max_person_height=60)
    with closing(load_batches(sampler, [config], seed=7, worker_count=2)) as batches:
        for step, (images, boxes) in enumerate(itertools.islice(batches, 15)):
            generator = np.random.default_rng([7, step])
            expected_images, targets = sampler.sample_batch(sample_crop_config([config], generator), generator)
            np.testing.assert_array_equal(images, expected_images)
            np.testing.assert_array_equal(boxes, pad_boxes(targets, config.batch_size, MAX_BOXES_PER_CROP))
