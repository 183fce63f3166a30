"""A constant-velocity Kalman filter for boxes, with a variable time step in seconds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runtime.common.boxes import get_box_centers, get_box_sizes
from runtime.common.types import FloatArray
from tracking.single_camera.config import KalmanConfig

DEGREES_OF_FREEDOM = 6  # of the Student's t-distribution of innovations


class KalmanState(NamedTuple):
    """Arrays have shape (4,): center x, center y, width, height. The four coordinates are independent."""

    position: FloatArray  # pixels
    velocity: FloatArray  # pixels per second
    position_variance: FloatArray
    velocity_variance: FloatArray
    covariance: FloatArray  # of position and velocity
    box_height: float  # at the last measurement; all noise is proportional to it


class KalmanFilter:
    """The filter's equations. Its methods return new states and never modify their arguments."""

    def __init__(self, config: KalmanConfig) -> None:
        self._measurement_std = np.array(config.measurement_std)
        self._initial_velocity_std = np.array(config.initial_velocity_std)
        self._acceleration_std = np.array(config.acceleration_std)
        self._camera_motion_noise_ratio = config.camera_motion_noise_ratio

    def create_state(self, box: FloatArray) -> KalmanState:
        """Return the state of a new track at `box` (x1, y1, x2, y2)."""
        position = _convert_to_measurements(box)
        box_height = float(position[3])
        return KalmanState(
            position=position,
            velocity=np.zeros(4),
            position_variance=(self._measurement_std * box_height) ** 2,
            velocity_variance=(self._initial_velocity_std * box_height) ** 2,
            covariance=np.zeros(4),
            box_height=box_height,
        )

    def predict(self, state: KalmanState, seconds: float, camera_motion: FloatArray) -> KalmanState:
        """Advance `state` by `seconds`, during which the image content shifted by `camera_motion` (x, y in pixels)."""
        process_noise = (self._acceleration_std * state.box_height) ** 2 * seconds
        position = state.position + state.velocity * seconds
        position[:2] += camera_motion
        position_variance = state.position_variance.copy()
        position_variance[:2] += (self._camera_motion_noise_ratio * camera_motion) ** 2
        position_variance += seconds * (2 * state.covariance + seconds * (state.velocity_variance + process_noise / 3))
        return KalmanState(
            position=position,
            velocity=state.velocity,
            position_variance=position_variance,
            velocity_variance=state.velocity_variance + process_noise,
            covariance=state.covariance + seconds * (state.velocity_variance + process_noise / 2),
            box_height=state.box_height,
        )

    def update(self, state: KalmanState, box: FloatArray) -> KalmanState:
        """Correct the predicted `state` with the measured `box` (x1, y1, x2, y2)."""
        innovation = _convert_to_measurements(box) - state.position
        innovation_variance = state.position_variance + (self._measurement_std * state.box_height) ** 2
        position_gain = state.position_variance / innovation_variance
        velocity_gain = state.covariance / innovation_variance
        position = state.position + position_gain * innovation
        return KalmanState(
            position=position,
            velocity=state.velocity + velocity_gain * innovation,
            position_variance=state.position_variance * (1 - position_gain),
            velocity_variance=state.velocity_variance - velocity_gain * state.covariance,
            covariance=state.covariance * (1 - position_gain),
            box_height=max(float(position[3]), 1.0),
        )

    def compute_motion_costs(self, states: Sequence[KalmanState], boxes: FloatArray) -> FloatArray:
        """Return the negative log-likelihood of each box under each state, of shape (len(states), len(boxes)).

        The cost is 0 for an exact match to a state without variance. The distribution is heavy-tailed, because the box
        of a partly occluded person is an outlier.
        """
        if not states or not len(boxes):
            return np.empty((len(states), len(boxes)))
        positions = np.array([state.position for state in states])[:, None]
        position_variances = np.array([state.position_variance for state in states])[:, None]
        box_heights = np.array([state.box_height for state in states])[:, None, None]
        measurement_variances = (self._measurement_std * box_heights) ** 2
        innovations = _convert_to_measurements(boxes) - positions
        squared_distances = innovations**2 / (position_variances + measurement_variances)
        distance_costs = (DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(squared_distances / DEGREES_OF_FREEDOM)
        uncertainty_costs = np.log1p(position_variances / measurement_variances) / 2
        return np.asarray((distance_costs + uncertainty_costs).sum(axis=2))


def _convert_to_measurements(boxes: FloatArray) -> FloatArray:
    return np.concatenate([get_box_centers(boxes), get_box_sizes(boxes)], axis=-1)
