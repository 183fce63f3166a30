"""The average precision of a detector, computed by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detector.inference import Detector
from detector.training.annotations import AnnotatedImage
from runtime.common.boxes import get_box_sizes
from runtime.common.errors import UserError
from runtime.common.images import read_image
from runtime.common.progress import show_progress
from runtime.common.types import BoolArray, FloatArray

MIN_SCORE = 0.005
METRIC_INDICES = {"AP50": 1, "AP50-95": 0, "AP-small": 3, "AP-medium": 4, "AP-large": 5}  # into COCOeval.stats


@dataclass(frozen=True)
class EvaluationResult:
    metrics: dict[str, float]  # in percent; a size range without ground truth is omitted
    scores: FloatArray  # of the detections that the COCO protocol does not ignore
    is_true_positive: BoolArray  # for each of those detections, at an IoU of 0.5


def evaluate_detector(detector: Detector, annotated_images: Sequence[AnnotatedImage]) -> EvaluationResult:
    """Run `detector` on `annotated_images` and score its detections by the COCO protocol."""
    if not any(len(annotated.boxes) for annotated in annotated_images):
        raise UserError("the labels contain no people, so average precision is undefined")
    image_count = len(annotated_images)
    ground_truth = []
    detections = []
    with show_progress("Detecting", image_count) as advance:
        for image_id, annotated in enumerate(annotated_images):
            image = read_image(annotated.path)
            height, width = image.shape[:2]
            ground_truth += _build_ground_truth(image_id, annotated, width, height)
            for detection in detector.detect([image], MIN_SCORE)[0]:
                detections.append(_build_annotation(image_id, detection, score=float(detection[4])))
            advance()
    with redirect_stdout(io.StringIO()):
        evaluator = COCOeval(
            _build_coco_index(ground_truth, image_count), _build_coco_index(detections, image_count), "bbox"
        )
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    metrics = {
        name: round(100 * float(evaluator.stats[index]), 2)
        for name, index in METRIC_INDICES.items()
        if evaluator.stats[index] >= 0
    }
    # evalImgs starts with the area range "all", and row 0 of each array is for an IoU of 0.5.
    image_results = [result for result in evaluator.evalImgs[:image_count] if result]
    is_ignored = np.concatenate([result["dtIgnore"][0] for result in image_results]).astype(bool)
    scores = np.concatenate([result["dtScores"] for result in image_results])
    is_matched = np.concatenate([result["dtMatches"][0] for result in image_results]) > 0
    return EvaluationResult(metrics, scores[~is_ignored], is_matched[~is_ignored])


def _build_ground_truth(image_id: int, annotated: AnnotatedImage, width: int, height: int) -> list[dict[str, Any]]:
    pixel_scale = np.array([width, height, width, height])
    boxes = annotated.boxes * pixel_scale
    areas = get_box_sizes(boxes).prod(1) if annotated.areas is None else annotated.areas
    people = [_build_annotation(image_id, box, area=area) for box, area in zip(boxes, areas, strict=True)]
    crowds = [_build_annotation(image_id, box * pixel_scale, iscrowd=1) for box in annotated.crowd_boxes]
    return people + crowds


def _build_annotation(image_id: int, box: FloatArray, **overrides: float) -> dict[str, Any]:
    x, y, width, height = np.r_[box[:2], get_box_sizes(box)].tolist()
    return {
        "image_id": image_id,
        "category_id": 1,
        "bbox": [x, y, width, height],
        "area": width * height,
        "iscrowd": 0,
    } | overrides


def _build_coco_index(annotations: list[dict[str, Any]], image_count: int) -> COCO:
    index = COCO()
    index.dataset = {
        "images": [{"id": image_id} for image_id in range(image_count)],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
        "categories": [{"id": 1}],
    }
    index.createIndex()
    return index
