"""Compare the latency and average precision of the detector and a baseline on the frames of labeled scenes.

DIRECTORY contains footage/<scene>/<camera>.mp4 and .txt (frame,id,x,y,w,h,counted), and baselines/yolov5n-person.onnx.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from app.settings import Settings
from benchmarks.timing import create_onnxruntime_session, measure_interleaved
from detector.evaluation import MIN_SCORE
from detector.inference import Detector, pad_image
from runtime.common.boxes import compute_iou, get_box_sizes
from runtime.common.types import FloatArray, Image
from runtime.process_setup import configure_environment
from tracking.evaluation.metrics import read_mot_rows
from tracking.video.file_source import read_video_frames

FRAME_STRIDES = {"pets09-s2l1": 10, "tud-stadtmitte": 6, "terrace": 10, "mot16-09": 10}
MAX_DETECTIONS = 100  # for each frame, as in the COCO protocol
TIMED_FRAME_COUNT = 30
TIMED_MIN_SCORE = 0.1


@dataclass(frozen=True)
class LabeledFrame:
    image: Image
    ground_truth: FloatArray  # (n, 5) of x1, y1, x2, y2 in pixels, and 1 if the person is counted or 0 if ignored


@dataclass(frozen=True)
class Accuracy:
    """All values are in percent."""

    average_precision: float
    default_f1: float  # at the default min_score
    best_f1: float


def read_scene(scene_directory: Path) -> list[LabeledFrame]:
    frames = []
    for video_path in sorted(scene_directory.glob("*.mp4")):
        rows_by_frame_number = read_mot_rows(video_path.with_suffix(".txt"))
        for index, frame in enumerate(read_video_frames(video_path.stem, [video_path], 0)):
            if index % FRAME_STRIDES[scene_directory.name] == 0:
                rows = rows_by_frame_number.get(index + 1, np.empty((0, 6)))
                frames.append(LabeledFrame(frame.to_image(), np.delete(rows, 4, 1)))
    return frames


def match_detections(detections: FloatArray, ground_truth: FloatArray, iou_threshold: float) -> list[tuple[float, int]]:
    """Match greedily, and return (score, 1 if it is a true positive) for each detection that is not ignored."""
    results = []
    is_unmatched = np.ones(len(ground_truth), bool)
    counted_flags = ground_truth[:, 4]
    for score, ious in zip(detections[:, 4], compute_iou(detections, ground_truth), strict=True):
        priorities = (is_unmatched & (ious >= iou_threshold)) * (ious + counted_flags)
        if not priorities.any():
            results.append((score, 0))
            continue
        match_index = priorities.argmax()
        is_unmatched[match_index] = False
        if counted_flags[match_index]:
            results.append((score, 1))
    return results


def measure_accuracy(detector: Detector, frames: list[LabeledFrame], iou_threshold: float) -> Accuracy:
    """Average precision is interpolated at 101 recall values, as in the COCO protocol."""
    results = []
    for frame in frames:
        detections = detector.detect([frame.image], MIN_SCORE)[0][:MAX_DETECTIONS]
        results += match_detections(detections, frame.ground_truth, iou_threshold)
    scores, true_positives = np.array(sorted(results, key=lambda result: -result[0])).T
    precisions = true_positives.cumsum() / np.arange(1, len(true_positives) + 1)
    recalls = true_positives.cumsum() / sum(frame.ground_truth[:, 4].sum() for frame in frames)
    precision_envelope = np.r_[np.maximum.accumulate(precisions[::-1])[::-1], 0]
    average_precision = precision_envelope[np.searchsorted(recalls, np.linspace(0, 1, 101))].mean()
    f1_scores = 2 * precisions * recalls / (precisions + recalls + 1e-9)
    default_f1 = f1_scores[scores >= Settings().min_score][-1]
    return Accuracy(100 * float(average_precision), 100 * float(default_f1), 100 * float(f1_scores.max()))


def load_baseline_detector(path: Path) -> Callable[[Image], object]:
    """Return a function that resizes and pads an image, runs the model in ONNX Runtime, and applies NMS."""
    session = create_onnxruntime_session(path)

    def detect_people(image: Image) -> object:
        scale = min(1, 640 / max(image.shape))
        resized = cv2.resize(image, None, fx=scale, fy=scale)
        height, width = resized.shape[:2]
        size = np.array([width, height])
        padded = pad_image(resized, size + -size % 32)
        rows = session.run(None, {"images": cv2.dnn.blobFromImage(padded, 1 / 255)})[0][0]
        rows = rows[rows[:, 4] > TIMED_MIN_SCORE]
        return cv2.dnn.NMSBoxes(np.c_[rows[:, :2], get_box_sizes(rows)].tolist(), rows[:, 4], TIMED_MIN_SCORE, 0.5)

    return detect_people


def measure_scene(scene_directory: Path, model: str, baseline_path: Path) -> list[float]:
    """Return the values of the scene's table row."""
    frames = read_scene(scene_directory)
    images = [frame.image for frame in frames[:TIMED_FRAME_COUNT]]
    detector = Detector(model)

    def detect_people(image: Image) -> object:
        return detector.detect([image], TIMED_MIN_SCORE)

    functions = [detect_people, load_baseline_detector(baseline_path)]
    initial_ms, initial_baseline_ms = measure_interleaved(functions, images)
    iou_threshold = 0.3 if scene_directory.name == "terrace" else 0.5
    accuracy = measure_accuracy(detector, frames, iou_threshold)
    baseline_accuracy = measure_accuracy(Detector(str(baseline_path)), frames, iou_threshold)
    measure_interleaved([detect_people], images * 3)  # triggers the static compilation for this size
    compiled_ms, final_baseline_ms = measure_interleaved(functions, images)
    return [
        accuracy.average_precision,
        baseline_accuracy.average_precision,
        accuracy.default_f1,
        accuracy.best_f1,
        initial_ms,
        compiled_ms,
        (initial_baseline_ms + final_baseline_ms) / 2,
    ]


def main() -> None:
    configure_environment()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--detector", default=Settings().detector)
    options = parser.parse_args()
    baseline_path = options.directory / "baselines/yolov5n-person.onnx"
    print("| Scene | AP | Baseline AP | F1 | Best F1 | Initial ms/frame | Compiled ms/frame | Baseline ms/frame |")
    print("|---" * 8 + "|")
    for scene in FRAME_STRIDES:
        values = measure_scene(options.directory / "footage" / scene, options.detector, baseline_path)
        print(f"| {scene} |", " | ".join(f"{value:.1f}" for value in values), "|")


if __name__ == "__main__":
    main()
