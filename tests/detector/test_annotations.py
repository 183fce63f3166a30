"""Reading YOLO and COCO labels, and selecting the COCO subset."""

import json
from pathlib import Path

import numpy as np
import pytest

from detector.training import coco_subset
from detector.training.annotations import DetectionDatasetConfig, load_annotated_images
from detector.training.coco_subset import compute_sampling_weight, estimate_aspect_ratio
from runtime.common.errors import UserError
from runtime.common.images import read_image, write_image

CENTERED_BOX = [0.25, 0.25, 0.75, 0.75]
MISSING_IMAGE = {"id": 1, "file_name": "missing.jpg", "width": 8, "height": 8}


def parse_yolo_label(content, **options):
    write_image(Path("data/images/a.png"), np.zeros((8, 8, 3), np.uint8))
    Path("data/labels").mkdir(exist_ok=True)
    Path("data/labels/a.txt").write_bytes(content)
    (annotated,) = load_annotated_images(DetectionDatasetConfig(image_directory=Path("data/images"), **options))
    return annotated.boxes.tolist()


def test_yolo_label_accepts_bom_crlf_tabs_and_other_classes():
    assert parse_yolo_label(b"\xef\xbb\xbf0 0.5 0.5 0.5 0.5\r\n\r\n7\t0.1 0.1 0.1 0.1") == [CENTERED_BOX]


def test_yolo_polygon_becomes_its_bounding_box():
    assert parse_yolo_label(b"2 0.25 0.25 0.75 0.5 0.5 0.75\n", person_class="2") == [CENTERED_BOX]


def test_empty_yolo_label_has_no_boxes():
    assert parse_yolo_label(b"") == []


@pytest.mark.parametrize(
    "line", [b"0 120 80 30 60", b"0 0,5 0,5 0,2 0,2", b"0 0.5 0.5 0.2", "0 .5 .5 .2 .2".encode("utf-16")]
)
def test_invalid_yolo_label_reports_file_and_line(line):
    with pytest.raises(UserError, match=r"a\.txt, line 1"):
        parse_yolo_label(line)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ([1, 2], "not a COCO file"),
        ({"categories": [{"id": 1, "name": "car"}]}, "has no class"),
        ({"categories": [{"id": 1, "name": "person"}], "annotations": [], "images": [MISSING_IMAGE]}, "missing.jpg"),
    ],
)
def test_invalid_coco_file_reports_cause(content, expected_message):
    Path("coco.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=expected_message):
        load_annotated_images(DetectionDatasetConfig(image_directory=Path(), label_path=Path("coco.json")))


@pytest.mark.parametrize(("width", "height"), [(640, 427), (375, 500)])
def test_aspect_ratio_is_recovered_from_coco_labels(width, height):
    x, y, box_width, box_height = np.array([[12.34, 56.71, 101.13, 203.57], [150.09, 7.77, 33.31, 90.43]]).T
    boxes = np.c_[x + box_width / 2, y + box_height / 2, box_width, box_height] / ([width, height] * 2)
    assert estimate_aspect_ratio(np.c_[[0, 0], boxes.round(6)]) == width / height


def test_coco_subset_prefers_furniture_and_omits_crowds():
    person = [0, 0.5, 0.5, 0.2, 0.6]
    chair = [56, 0.5, 0.7, 0.3, 0.3]
    assert compute_sampling_weight(np.array([person, chair])) > compute_sampling_weight(np.array([person])) > 0
    assert compute_sampling_weight(np.array([person] * 13)) == 0


def test_coco_subset_restores_aspect_ratio_and_writes_only_person_labels(tmp_path, monkeypatch):
    write_image(tmp_path / "a.jpg", np.zeros((64, 64, 3), np.uint8))
    (tmp_path / "a.txt").write_text("0 0.098289 0.330198 0.158016 0.424104\n56 0.260539 0.110385 0.052047 0.188396\n")
    output_directory = tmp_path / "subset"
    monkeypatch.setattr("sys.argv", ["coco_subset", str(tmp_path), str(tmp_path), str(output_directory)])
    coco_subset.main()
    (annotated,) = load_annotated_images(DetectionDatasetConfig(image_directory=output_directory))
    assert read_image(annotated.path).shape == (256, 341, 3)
    np.testing.assert_allclose(annotated.boxes * [640, 480, 640, 480], [[12.34, 56.71, 113.47, 260.28]], atol=0.01)
