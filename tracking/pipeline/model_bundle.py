"""The detector and the embedder, with their thresholds."""

from dataclasses import dataclass

from detector.inference import Detector
from reid.inference import Embedder
from tracking.association.thresholds import MatchThresholds


@dataclass(frozen=True)
class ModelBundle:
    detector: Detector
    embedder: Embedder
    min_score: float  # the confidence from which a detection counts as a person without support from a track
    thresholds: MatchThresholds
