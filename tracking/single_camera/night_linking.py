"""Link a new monochrome sighting to the color sighting whose track broke shortly before it in night mode.

Association has only the color embedding of that sighting, which infrared crops do not match. Here its infrared frames
and its last position are also known. The linked sighting reports the color embedding, so association joins the two. It
stays monochrome, so the link never carries a name.
"""

from collections.abc import Iterable

import numpy as np

from runtime.common.boxes import get_box_centers, get_box_sizes
from tracking.single_camera.config import NightLinkConfig, TrackerConfig
from tracking.single_camera.sighting_builder import ColorAppearance, SightingBuilder


def find_color_appearance(
    new_builder: SightingBuilder, builders: Iterable[SightingBuilder], config: TrackerConfig
) -> ColorAppearance | None:
    """Return the color appearance of the sighting among `builders` that `new_builder` unambiguously continues.

    Return None if there is no such sighting, or if it has no color appearance.
    """
    candidates = [
        builder
        for builder in builders
        if builder.is_confirmed and _can_precede(builder, new_builder, config.night_link)
    ]
    if not candidates:
        return None
    embedding = new_builder.compute_latest_embedding()
    similarities = np.array([candidate.compute_similarity(embedding) for candidate in candidates])
    if similarities.max() < config.appearance_threshold:
        return None
    min_margin = config.night_link.min_margin_ratio * (1 - config.appearance_threshold)
    best_indices = np.flatnonzero(similarities > similarities.max() - min_margin)
    appearances = [candidates[index].get_color_appearance() for index in best_indices]
    # Fragments that were already linked to the same color sighting do not compete with each other.
    source_keys = {appearance.key if appearance else None for appearance in appearances}
    return appearances[0] if len(source_keys) == 1 else None


def _can_precede(builder: SightingBuilder, new_builder: SightingBuilder, config: NightLinkConfig) -> bool:
    """Return whether a person could walk from the last box of `builder` to the first box of `new_builder`."""
    gap_seconds = new_builder.start_time - builder.end_time
    if not 0 < gap_seconds <= config.max_gap_seconds:
        return False
    height = max(get_box_sizes(builder.last_box)[1], get_box_sizes(new_builder.first_box)[1])
    distance = np.linalg.norm(get_box_centers(new_builder.first_box) - get_box_centers(builder.last_box))
    return bool(distance <= height * (config.position_tolerance + config.max_speed * gap_seconds))
