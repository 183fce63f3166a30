"""IDF1, HOTA and MOTA, computed by TrackEval. All cameras count as one sequence, so ids must agree across them."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from trackeval.metrics import CLEAR, HOTA, Identity

from runtime.common.boxes import compute_iou
from runtime.common.errors import UserError
from runtime.common.types import FloatArray

# The columns of the rows that read_mot_rows returns, after x1, y1, x2, y2.
ID_COLUMN = 4
IS_SCORED_COLUMN = 5
TRACKEVAL_KEYS = {"IDF1": "IDF1", "HOTA": "HOTA", "MOTA": "MOTA", "recall": "CLR_Re", "precision": "CLR_Pr"}


class _Timestep(NamedTuple):
    label_ids: FloatArray
    result_ids: FloatArray
    ious: FloatArray  # shape (len(label_ids), len(result_ids))


def read_mot_rows(path: Path) -> dict[int, FloatArray]:
    """Read a MOTChallenge file. Return, by frame number, rows of x1, y1, x2, y2, id, and 1 if the box is scored."""
    try:
        lines = path.read_text("utf-8-sig").replace(",", " ").splitlines()
        with warnings.catch_warnings(action="ignore"):  # loadtxt warns about an empty file
            table = np.loadtxt(lines, ndmin=2)
    except ValueError as error:
        raise UserError(f"{path} does not contain MOTChallenge rows in UTF-8: {error}") from None
    if not len(table):
        return {}
    if table.shape[1] < 6 or not np.isfinite(table).all() or table[:, 4:6].min() < 0:
        raise UserError(f"{path}: each row must start frame,id,x,y,width,height")
    frame_id_pairs, pair_counts = np.unique(table[:, :2], axis=0, return_counts=True)
    if pair_counts.max() > 1:
        frame_number, duplicate_id = frame_id_pairs[pair_counts.argmax()]
        raise UserError(f"{path}: frame {frame_number:g} has the id {duplicate_id:g} twice")

    table = table[table[:, 0].argsort()]
    ids = table[:, 1]
    top_left = table[:, 2:4]
    bottom_right = top_left + table[:, 4:6].clip(1e-6)
    is_scored = table[:, 6] != 0 if table.shape[1] > 6 else np.ones(len(table))
    rows = np.column_stack([top_left, bottom_right, ids, is_scored])
    frame_numbers, start_offsets = np.unique(table[:, 0].astype(int), return_index=True)
    return dict(zip(frame_numbers.tolist(), np.split(rows, start_offsets[1:]), strict=True))


def evaluate_tracking(labels_path: Path, results_path: Path, iou_threshold: float) -> dict[str, float]:
    """Return the metrics of TRACKEVAL_KEYS in percent, and the counts of result "ids" and labeled "people".

    Both paths are MOTChallenge files of one camera, or both are directories of <camera>.txt.
    """
    if labels_path.is_dir():
        file_pairs = [(path, results_path / path.name) for path in sorted(labels_path.glob("*.txt"))]
    else:
        file_pairs = [(labels_path, results_path)]
    no_rows = np.empty((0, 6))
    timesteps = []
    for label_file, result_file in file_pairs:
        labels = read_mot_rows(label_file)
        results = read_mot_rows(result_file)
        for frame_number in sorted(labels.keys() | results.keys()):
            label_rows = labels.get(frame_number, no_rows)
            result_rows = results.get(frame_number, no_rows)
            timesteps.append(_build_timestep(label_rows, result_rows, iou_threshold))
    if not any(len(timestep.label_ids) for timestep in timesteps):
        raise UserError(f"{labels_path} contains no labeled people")

    sequence: dict[str, Any] = {
        "num_timesteps": len(timesteps),
        "similarity_scores": [timestep.ious for timestep in timesteps],
        **_build_id_fields("gt", [timestep.label_ids for timestep in timesteps]),
        **_build_id_fields("tracker", [timestep.result_ids for timestep in timesteps]),
    }
    config = {"THRESHOLD": iou_threshold, "PRINT_CONFIG": False}
    scores = {}
    for metric in (Identity(config), CLEAR(config), HOTA()):
        scores.update(metric.eval_sequence(sequence))
    metrics = {name: round(100 * float(np.mean(scores[key])), 1) for name, key in TRACKEVAL_KEYS.items()}
    return metrics | {"ids": sequence["num_tracker_ids"], "people": sequence["num_gt_ids"]}


def _build_timestep(label_rows: FloatArray, result_rows: FloatArray, iou_threshold: float) -> _Timestep:
    """Remove the labels that are not scored, and the results that match them."""
    ious = compute_iou(label_rows, result_rows)
    is_scored = label_rows[:, IS_SCORED_COLUMN] > 0
    label_indices, result_indices = linear_sum_assignment(ious * (ious >= iou_threshold), maximize=True)
    is_match = ious[label_indices, result_indices] >= iou_threshold
    ignored_indices = result_indices[is_match & ~is_scored[label_indices]]
    return _Timestep(
        label_ids=label_rows[is_scored, ID_COLUMN],
        result_ids=np.delete(result_rows[:, ID_COLUMN], ignored_indices),
        ious=np.delete(ious[is_scored], ignored_indices, axis=1),
    )


def _build_id_fields(prefix: str, ids_by_timestep: Sequence[FloatArray]) -> dict[str, Any]:
    """Return TrackEval's input fields for `prefix` "gt" or "tracker", with the ids renumbered from 0."""
    unique_ids, renumbered_ids = np.unique(np.concatenate(ids_by_timestep), return_inverse=True)
    end_offsets = np.cumsum([len(ids) for ids in ids_by_timestep])
    return {
        f"{prefix}_ids": np.split(renumbered_ids, end_offsets[:-1]),
        f"num_{prefix}_ids": len(unique_ids),
        f"num_{prefix}_dets": len(renumbered_ids),
    }
