"""The tuning parameters of the per-camera stage."""

from dataclasses import dataclass

BoxParameters = tuple[float, float, float, float]
"""A value for each of center x, center y, width and height."""


@dataclass(frozen=True)
class KalmanConfig:
    """Standard deviations, in units of the box's height."""

    measurement_std: BoxParameters = (0.04, 0.04, 0.08, 0.08)
    initial_velocity_std: BoxParameters = (0.7, 0.25, 0.02, 0.15)  # per second
    acceleration_std: BoxParameters = (0.4, 0.15, 0.05, 0.1)  # of the change in velocity over one second
    camera_motion_noise_ratio: float = 0.2  # of the camera motion: parallax shifts people more than the background


@dataclass(frozen=True)
class MotionConfig:
    """The motion detector and the camera motion estimate, which work on thumbnails."""

    min_change_levels: int = 8  # of 255, above which a pixel counts as changed
    min_changed_pixel_count: int = 2
    occupied_interval_seconds: float = 0.9  # between analyzed frames of a static scene with tracks
    empty_interval_seconds: float = 10  # likewise, without tracks
    camera_motion_changed_fraction: float = 0.1  # of the pixels, above which camera motion is estimated
    max_residual_ratio: float = 0.85  # of a block's difference after and before compensating for camera motion


@dataclass(frozen=True)
class StaticFilterConfig:
    """The box displacement that distinguishes a person from a mannequin or a poster."""

    min_shift: float = 0.06  # in units of the box's height
    min_log_scale_change: float = 0.2  # of the box's height, for a person who walks along the optical axis
    min_displaced_box_count: int = 2  # consecutive
    min_quality: float = 0.1
    # A new track at the position of a recently ended track, with the same appearance, needs no displacement.
    cache_size: int = 100
    cache_max_age_seconds: float = 600
    cache_iou_threshold: float = 0.5


@dataclass(frozen=True)
class LivenessConfig:
    """The non-rigid pixel change that distinguishes a stationary person from a mannequin or a poster."""

    margin_ratio: float = 0.15  # of the box's height, added on each side as the surround
    sample_interval_seconds: float = 0.85  # below MotionConfig.occupied_interval_seconds
    baseline_sample_count: int = 3  # a patch is compared with the patch this many samples earlier, to find slow motion
    peak_cell_rank: int = 6  # a region's change is that of its cell of this rank, which ignores isolated noise
    min_change_levels: float = 8  # of 255
    min_surround_ratio: float = 2.5  # of the change inside the box to the change around it
    min_change_count: int = 4  # more than baseline_sample_count, so that one lasting change is not enough
    window_seconds: float = 30  # in which min_change_count changes must occur
    min_cell_count: int = 100  # unoccluded, both inside the box and around it


@dataclass(frozen=True)
class SightingConfig:
    """When a track becomes a sighting, and how its appearance accumulates."""

    # A shorter track counts as a false detection.
    min_hit_count: int = 3
    min_duration_seconds: float = 0.3
    max_frame_weight_seconds: float = 0.5  # the most that one frame adds to a sighting's weight
    color_check_interval_seconds: float = 1
    color_debounce_seconds: float = 2.5


@dataclass(frozen=True)
class NightLinkConfig:
    """When a new monochrome sighting continues a sighting whose track broke in night mode."""

    max_gap_seconds: float = 4
    revision_seconds: float = 2  # from the new sighting's start, in which the link is decided again at each frame
    position_tolerance: float = 0.3  # in units of the box's height
    max_speed: float = 1.2  # box heights per second
    min_margin_ratio: float = 0.2  # of 1 - appearance_threshold: the lead in similarity over every other sighting


@dataclass(frozen=True)
class TrackerConfig:
    """Costs are negative log-likelihoods, as `compute_motion_costs` returns them."""

    min_score: float  # a detection with a lower confidence can continue a track, but cannot start a track
    appearance_threshold: float  # the embedder's cosine similarity from which two crops show the same person
    low_confidence_ratio: float = 0.2  # of min_score, below which detections are discarded

    # Assignment
    max_cost: float = 14.5
    max_low_confidence_cost: float = 11.0
    appearance_cost: float = 6.7  # at a cosine similarity of appearance_threshold
    min_assignment_margin: float = 5.0  # below this the track gets a new id: fragmentation is safer than an ID switch
    # After a longer occlusion, a detection below appearance_threshold also gives the track a new id.
    max_unverified_gap_seconds: float = 0.5

    # Track lifetime
    max_contained_fraction: float = 0.8  # a box this far inside a more confident box may be a body part: no new track
    max_track_age_seconds: float = 2.0  # since the last matched detection
    appearance_decay_seconds: float = 3.0  # the time constant of a track's mean embedding

    # A detection reuses a track's cached embedding if all of these hold.
    reuse_max_cost: float = 6.0
    reuse_min_margin: float = 8.0  # over every other track and detection
    reuse_max_age_seconds: float = 0.45  # of the cached embedding; 0 disables reuse
    reuse_min_hit_count: int = 3
    reuse_max_quality_ratio: float = 1.3  # of the detection's crop quality to that of the cached embedding

    kalman: KalmanConfig = KalmanConfig()
    motion: MotionConfig = MotionConfig()
    static_filter: StaticFilterConfig = StaticFilterConfig()
    liveness: LivenessConfig = LivenessConfig()
    sighting: SightingConfig = SightingConfig()
    night_link: NightLinkConfig = NightLinkConfig()
