"""Select the bundled detector's subset of COCO train2017.

Usage: `python -m detector.training.coco_subset IMAGES LABELS OUTPUT`.
IMAGES contains the images, at any size and aspect ratio, and LABELS their YOLO files for all 80 classes.
"""

import argparse
from pathlib import Path

import numpy as np

from runtime.common.images import encode_jpeg, read_image, resize_image
from runtime.common.types import FloatArray

PERSON_CLASS = 0
FURNITURE_CLASSES = (13, 56, 57, 60, 62, 63, 66)  # bench, chair, couch, dining table, tv, laptop, keyboard
LUGGAGE_CLASSES = (24, 25, 26, 28)  # backpack, umbrella, handbag, suitcase
SPORT_CLASSES = tuple(range(29, 39))  # frisbee to tennis racket
CROWD_COUNT = 13  # from this many people, annotators drew crowd regions, which YOLO files omit
POSITIVE_COUNT = 25_000
NEGATIVE_COUNT = 4_000
SHORT_SIDE = 256  # pixels


def parse_labels(text: str) -> FloatArray:
    """Return rows of (class, center x, center y, width, height), in fractions of the image."""
    return np.array(text.split(), float).reshape(-1, 5)


def compute_sampling_weight(labels: FloatArray) -> float:
    """Return an image's sampling weight: high for rooms and streets with people of medium size, 0 for crowds."""
    classes = labels[:, 0]
    heights = labels[classes == PERSON_CLASS, 4]
    has_furniture = np.isin(classes, FURNITURE_CLASSES).any()
    if not len(heights):
        return 4.0 if has_furniture else 1.0
    if len(heights) >= CROWD_COUNT or heights.max() < 0.15:
        return 0.0
    weight = 0.3 + min(5, int(((heights > 0.15) & (heights < 0.9)).sum()))
    if np.isin(classes, SPORT_CLASSES).any():
        weight *= 0.3
    if has_furniture:
        weight *= 4
    if np.isin(classes, LUGGAGE_CLASSES).any():
        weight *= 2
    return weight


def select_images(labels_by_name: dict[str, FloatArray]) -> list[str]:
    """Sample POSITIVE_COUNT images with people and NEGATIVE_COUNT without, by weight and without replacement."""
    generator = np.random.default_rng(0)
    priorities = {
        name: compute_sampling_weight(labels) / generator.exponential()
        for name, labels in sorted(labels_by_name.items())
    }
    ranking = sorted((name for name in priorities if priorities[name]), key=lambda name: -priorities[name])
    positives = [name for name in ranking if PERSON_CLASS in labels_by_name[name][:, 0]]
    negatives = [name for name in ranking if PERSON_CLASS not in labels_by_name[name][:, 0]]
    return positives[:POSITIVE_COUNT] + negatives[:NEGATIVE_COUNT]


def estimate_aspect_ratio(labels: FloatArray) -> float:
    """Recover the original width / height from `labels`, since COCO's box sides are multiples of 0.01 pixels."""
    lengths = np.arange(240, 641)
    priors = np.where(np.isin(lengths, (333, 360, 375, 426, 427, 428, 480, 500, 640)), 0, 0.03)
    sides = []
    for centers, extents in (labels[:, [1, 3]].T, labels[:, [2, 4]].T):
        hundredths = np.outer(lengths, np.r_[200 * centers, 100 * extents])
        residuals = np.abs(hundredths - hundredths.round()).mean(1)
        sides.append(lengths[(residuals + priors).argmin()])
    return float(np.clip(sides[0] / sides[1], 0.6, 1.8))


def compute_output_size(aspect_ratio: float) -> tuple[int, int]:
    """Return the width and height in pixels of an image whose short side is SHORT_SIDE."""
    return round(SHORT_SIDE * max(1, aspect_ratio)), round(SHORT_SIDE / min(1, aspect_ratio))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("images", "labels", "output"):
        parser.add_argument(argument, type=Path)
    options = parser.parse_args()
    labels_by_name = {path.stem: parse_labels(path.read_text()) for path in options.labels.glob("*.txt")}
    options.output.mkdir(parents=True, exist_ok=True)
    for name in select_images(labels_by_name):
        labels = labels_by_name[name]
        width, height = compute_output_size(estimate_aspect_ratio(labels))
        image = resize_image(read_image(options.images / f"{name}.jpg"), width, height)
        (options.output / f"{name}.jpg").write_bytes(encode_jpeg(image, 95))
        np.savetxt(options.output / f"{name}.txt", labels[labels[:, 0] == PERSON_CLASS], "%g")


if __name__ == "__main__":
    main()
