"""Readers for person annotations in the YOLO and COCO formats."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from detector.constants import PERSON_CLASS_NAMES
from runtime.common.errors import UserError
from runtime.common.images import list_images
from runtime.common.types import FloatArray
from runtime.training.config import RecipeSection


class DetectionDatasetConfig(RecipeSection):
    """A directory of images with person annotations."""

    image_directory: Annotated[Path, Field(alias="images")]
    # A directory of YOLO .txt files, or a COCO .json file. By default it follows the YOLO directory layout.
    label_path: Annotated[Path | None, Field(alias="labels")] = None
    # The class index, or the class name in a COCO file.
    person_class: Annotated[str, Field(alias="person")] = ""
    # The weight of each image of this data set, relative to the images of other data sets.
    sampling_weight: Annotated[float, Field(alias="odds")] = 1.0
    # Restores the aspect ratio of images that were resized to squares.
    horizontal_stretch: Annotated[float, Field(alias="stretch")] = 1.0


@dataclass(frozen=True)
class AnnotatedImage:
    """An image file and its ground truth. Boxes are (n, 4) of x1, y1, x2, y2 in fractions of the image size."""

    path: Path
    boxes: FloatArray
    crowd_boxes: FloatArray = field(default_factory=lambda: np.empty((0, 4)))  # regions without individual boxes
    areas: FloatArray | None = None  # of each person's segmentation in pixels, if the labels include it


def load_annotated_images(dataset: DetectionDatasetConfig) -> list[AnnotatedImage]:
    """Read the labels of `dataset`. The images are not decoded."""
    label_path = dataset.label_path or _infer_label_directory(dataset.image_directory)
    if label_path.is_file():
        return _read_coco_file(dataset, label_path)
    if not label_path.is_dir():
        raise UserError(f"{label_path} is neither a directory of YOLO labels nor a COCO file")
    person_class = dataset.person_class or "0"
    if not person_class.isdecimal():
        raise UserError(f"`person` must be a class index for YOLO labels, got '{person_class}'")
    annotated_images = []
    for image_path in list_images(dataset.image_directory):
        relative_path = image_path.relative_to(dataset.image_directory).with_suffix(".txt")
        boxes = _read_yolo_file(label_path / relative_path, int(person_class))
        annotated_images.append(AnnotatedImage(image_path, boxes))
    return annotated_images


def _infer_label_directory(image_directory: Path) -> Path:
    """Replace the last `images` component with `labels`. Without such a component, return `image_directory`."""
    prefix, separator, suffix = f"/{image_directory.as_posix()}/".rpartition("/images/")
    if not separator:
        return image_directory
    return Path(f"{prefix}/labels/{suffix}".removeprefix("/"))


def _read_yolo_file(path: Path, person_class: int) -> FloatArray:
    """Each line is a class index with a box or a polygon. In this format, a missing file means an empty image."""
    lines = path.read_text("utf-8-sig", "replace").splitlines() if path.exists() else []
    boxes = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            class_index, *coordinates = map(float, line.split())
            points = np.reshape(coordinates, (-1, 2))
            if len(points) < 2 or not (np.abs(points) < 2).all():
                raise ValueError
        except ValueError:
            raise UserError(
                f"{path}, line {line_number}: expected `class x y width height` in fractions of the image, in UTF-8"
            ) from None
        if len(points) == 2:
            center, size = points
            points = center + np.outer([-0.5, 0.5], size)
        if class_index == person_class:
            boxes.append([*points.min(0), *points.max(0)])
    return np.reshape(boxes, (-1, 4)).clip(0, 1)


def _read_coco_file(dataset: DetectionDatasetConfig, path: Path) -> list[AnnotatedImage]:
    try:
        content = json.loads(path.read_bytes())
        person_ids = _find_person_category_ids(content["categories"], dataset.person_class, path)
        rows_by_image_id = defaultdict(list)
        for annotation in content["annotations"]:
            if annotation["category_id"] in person_ids:
                x, y, width, height = annotation["bbox"]
                area = annotation.get("area") or width * height
                row = [x, y, x + width, y + height, area, annotation.get("iscrowd", 0)]
                rows_by_image_id[annotation["image_id"]].append(row)
        annotated_images = []
        for image in content["images"]:
            rows = np.array(rows_by_image_id[image["id"]], float).reshape(-1, 6)
            boxes = rows[:, :4] / ([image["width"], image["height"]] * 2)
            is_crowd = rows[:, 5] > 0
            image_path = dataset.image_directory / image["file_name"]
            annotated_images.append(AnnotatedImage(image_path, boxes[~is_crowd], boxes[is_crowd], rows[~is_crowd, 4]))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a COCO file of images, annotations and categories: {error!r}") from None
    missing_paths = [annotated.path for annotated in annotated_images if not annotated.path.is_file()]
    if missing_paths:
        raise UserError(f"{len(missing_paths)} images that {path} lists are missing, such as {missing_paths[0]}")
    return annotated_images


def _find_person_category_ids(categories: list[dict[str, Any]], person_class: str, path: Path) -> set[int]:
    """Return the ids of the categories whose id or name is `person_class`, or by default in PERSON_CLASS_NAMES."""
    names_by_id = {category["id"]: category["name"] for category in categories}
    accepted_names = {person_class.lower()} if person_class else set(PERSON_CLASS_NAMES)
    category_ids = {
        category_id for category_id, name in names_by_id.items() if {str(category_id), name.lower()} & accepted_names
    }
    if not category_ids:
        raise UserError(
            f"{path} has no class {' or '.join(sorted(accepted_names))}; set `person` to one of {names_by_id}"
        )
    return category_ids
