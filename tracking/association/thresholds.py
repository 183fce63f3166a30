"""The similarity thresholds of an embedder, from the settings and its model card."""

import logging
import math
from dataclasses import dataclass
from statistics import NormalDist

from reid.inference import Embedder

log = logging.getLogger(__name__)

# The names of the thresholds in settings and in model cards.
ASSOCIATION_KEY = "link_score"
NAME_KEY = "name_score"

# Each embedder has a different scale of cosines. For an unknown scale, a missed link is better than a false link.
FALLBACK_ASSOCIATION_THRESHOLD = 0.8
FALLBACK_NAME_THRESHOLD = 0.92


@dataclass(frozen=True)
class MatchThresholds:
    """Thresholds are cosine similarities."""

    association_threshold: float  # from which two sightings share an identity
    name_threshold: float  # with a reference, from which a sighting takes its name
    relaxed_threshold: float  # replaces name_threshold while the person is known to be present
    association_window_seconds: float  # the maximum time gap of an automatic link or name
    threshold_step_per_decade: float = 0.1  # the threshold increase that divides the false match rate by 10
    negative_mean: float = 0.0  # the mean cosine of two different people
    is_association_threshold_fixed: bool = True  # if False, it is the prior of a calibration on the site
    is_name_threshold_fixed: bool = True  # likewise

    @property
    def name_margin(self) -> float:
        """The minimum score difference between the best name and the runner-up."""
        return (1 - self.name_threshold) / 8


def resolve_thresholds(
    embedder: Embedder,
    association_window_seconds: float,
    association_threshold: float | None = None,
    name_threshold: float | None = None,
) -> MatchThresholds:
    """Take each threshold from its argument, else from the model card of `embedder`, else from the fallback."""
    card = embedder.weights.card
    arguments = {ASSOCIATION_KEY: association_threshold, NAME_KEY: name_threshold}
    configured_values = {key: value for key, value in arguments.items() if value}
    fallback_values = {ASSOCIATION_KEY: FALLBACK_ASSOCIATION_THRESHOLD, NAME_KEY: FALLBACK_NAME_THRESHOLD}
    values = fallback_values | card.thresholds | configured_values
    if missing_keys := [key for key in fallback_values if key not in card.thresholds | configured_values]:
        description = " and ".join(f"{key} is {values[key]}" for key in missing_keys)
        log.warning("%s carries no thresholds, so %s; set values that suit it", embedder.weights.name, description)
    if card.thresholds_fit is None:
        return MatchThresholds(values[ASSOCIATION_KEY], values[NAME_KEY], values[NAME_KEY], association_window_seconds)

    # The card's thresholds are quantiles of the cosines of negative pairs, which are about normally distributed.
    false_match_rates = card.thresholds_fit.false_match_rates
    threshold_gap = card.thresholds[NAME_KEY] - card.thresholds[ASSOCIATION_KEY]
    decade_count = math.log10(false_match_rates[ASSOCIATION_KEY] / false_match_rates[NAME_KEY])
    association_z_score = -NormalDist().inv_cdf(false_match_rates[ASSOCIATION_KEY])
    name_z_score = -NormalDist().inv_cdf(false_match_rates[NAME_KEY])
    negative_std = threshold_gap / (name_z_score - association_z_score)
    return MatchThresholds(
        association_threshold=values[ASSOCIATION_KEY],
        name_threshold=values[NAME_KEY],
        # The name threshold may be relaxed only to a threshold that was fitted together with it.
        relaxed_threshold=values[NAME_KEY if configured_values else ASSOCIATION_KEY],
        association_window_seconds=association_window_seconds,
        threshold_step_per_decade=threshold_gap / decade_count,
        negative_mean=card.thresholds[ASSOCIATION_KEY] - association_z_score * negative_std,
        is_association_threshold_fixed=ASSOCIATION_KEY in configured_values,
        is_name_threshold_fixed=bool(configured_values),
    )
