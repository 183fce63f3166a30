"""Detection, score calibration and evaluation."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.special import expit

from app.demo_data import load_sample_image, render_background
from detector.calibration import calibrate_scores, compute_raw_score, fit_platt_scaling
from detector.inference import Detector
from runtime.backends import openvino_backend
from runtime.common.boxes import compute_iou
from runtime.common.images import read_image, resize_image, write_image
from tests.support.in_process import invoke_cli

PERSON_BOXES = np.array([[53, 398, 245, 902], [225, 407, 343, 858]])  # in the sample image, which is 810x1080
BUS_CATEGORY_ID = 1
PERSON_CATEGORY_ID = 3


def test_batch_of_mixed_sizes_returns_detections_in_input_order(models):
    image = load_sample_image()
    images = [image, render_background(0), resize_image(image, 270, 360), image]
    full_size_boxes, background_boxes, downscaled_boxes, repeated_boxes = models.detector.detect(images, 0.5)
    assert len(background_boxes) == 0
    for boxes in (full_size_boxes, downscaled_boxes * 3, repeated_boxes):
        assert compute_iou(PERSON_BOXES, boxes).max(1).min() > 0.7


def test_fine_scale_detects_distant_people_in_4k_frame(models):
    frame = resize_image(render_background(0), 3840, 2160)
    frame[:, :1620] = resize_image(load_sample_image(), 1620, 2160)
    frame[300:660, 3000:3270] = resize_image(load_sample_image(), 270, 360)  # people 150 to 168 pixels high
    near_boxes = PERSON_BOXES * 2
    distant_boxes = PERSON_BOXES / 3 + [3000, 300] * 2
    detections = models.detector.detect([frame], models.min_score)[0]
    assert compute_iou(np.r_[near_boxes, distant_boxes], detections).max(1).min() > 0.5
    assert len(detections) <= 8
    base_scale_detections = Detector("yolov7-nano", min_height=1000).detect([frame], models.min_score)[0]
    assert compute_iou(distant_boxes, base_scale_detections).max(1).min() < 0.5


def test_static_compilation_for_repeated_input_size_preserves_boxes(monkeypatch):
    monkeypatch.setattr(openvino_backend, "RUNS_BEFORE_STATIC_COMPILE", 2)
    detector = Detector("yolov7-nano", "cpu")
    image = resize_image(load_sample_image()[300:948], 360, 288)
    dynamic_boxes = detector.detect([image], 0.5)[0]
    static_boxes = detector.detect([image], 0.5)[0]
    assert list(detector.backend._static_requests) == [(1, 288, 384, 3)]
    assert len(dynamic_boxes) >= 2
    assert compute_iou(dynamic_boxes[:2], static_boxes).max(1).min() > 0.9


def test_platt_scaling_recovers_true_parameters():
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 1.5, 20_000)
    is_true_positive = generator.random(len(logits)) < expit(2 * logits - 1)
    assert fit_platt_scaling(expit(logits), is_true_positive) == pytest.approx([2, -1], abs=0.1)


def test_raw_score_inverts_calibration():
    raw_score = compute_raw_score(0.3, [2, -1])
    assert calibrate_scores(np.array(raw_score), [2, -1]) == pytest.approx(0.3)


def test_platt_scaling_returns_none_for_too_few_examples():
    logits = np.linspace(-3, 3, 50)
    assert fit_platt_scaling(expit(logits), logits > 0) is None


def write_coco_dataset():
    """Write the sample image at four scales. Each has three people, a crowd region and a bus, with jittered boxes."""
    generator = np.random.default_rng(0)
    boxes = np.r_[PERSON_BOXES, [[600, 380, 810, 900], [400, 100, 500, 300], [0, 0, 800, 700]]]
    crowd_flags = (0, 0, 1, 0, 0)
    category_ids = (*[PERSON_CATEGORY_ID] * 4, BUS_CATEGORY_ID)
    images = []
    annotations = []
    for image_id, scale in enumerate((0.08, 0.15, 0.3, 0.5), 7):
        width = int(810 * scale)
        height = int(1080 * scale)
        write_image(Path(f"images/{image_id}.png"), resize_image(load_sample_image(), width, height))
        images.append({"id": image_id, "file_name": f"{image_id}.png", "width": width, "height": height})
        scaled_boxes = (boxes + generator.normal(0, 12, boxes.shape)) * scale
        for (x1, y1, x2, y2), is_crowd, category_id in zip(scaled_boxes, crowd_flags, category_ids, strict=True):
            geometry = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1) / 2, "iscrowd": is_crowd}
            annotations.append(
                geometry | {"id": len(annotations) + 1, "image_id": image_id, "category_id": category_id}
            )
    categories = [{"id": BUS_CATEGORY_ID, "name": "bus"}, {"id": PERSON_CATEGORY_ID, "name": "Person"}]
    Path("coco.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def test_eval_command_matches_pycocotools(models):
    write_coco_dataset()
    detections = [
        {
            "image_id": int(path.stem),
            "category_id": PERSON_CATEGORY_ID,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
        }
        for path in sorted(Path("images").iterdir())
        for x1, y1, x2, y2, score in models.detector.detect([read_image(path)], 0.005)[0].tolist()
    ]
    ground_truth = COCO("coco.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    reference.params.catIds = [PERSON_CATEGORY_ID]
    reference.evaluate()
    reference.accumulate()
    reference.summarize()

    metrics = json.loads(invoke_cli("eval", "detector", "images", "coco.json"))
    assert list(metrics) == ["AP50", "AP50-95", "AP-small", "AP-medium", "AP-large"]
    assert list(metrics.values()) == pytest.approx(100 * reference.stats[[1, 0, 3, 4, 5]], abs=0.01)
    assert 30 < metrics["AP50"] < 90
