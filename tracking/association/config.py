"""Tuning constants of cross-camera association. None depends on an embedder's scale of cosines."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AssociationConfig:
    # Which sightings a write reassociates.
    revision_window_seconds: float = 300
    max_revised_sightings: int = 600
    bulk_update_threshold: int = 100  # updates per write, above which the site counts as busy
    first_reassociation_seconds: float = 3  # on a busy site, the duration at which an open sighting is reassociated
    reassociation_interval_seconds: float = 15  # and again at every multiple of this duration

    # Clustering.
    max_monochrome_gap_seconds: float = 10
    max_evicted_fraction: float = 0.25  # of a cluster's weight, that may be moved out so that it can merge

    # Which finalized identities the reassociated sightings are compared with.
    neighbor_crop_count: int = 32  # proposed by the index for each changed sighting
    candidates_per_sighting: int = 8
    finalized_sightings_per_camera: int = 5

    # Identification.
    presence_window_seconds: float = 600  # around an anchor, in which relaxed_threshold applies
    max_named_context_sightings: int = 1000  # loaded to establish that presence
    impostor_anchor_count: int = 10  # the best candidates for a name, whose concurrent sightings count as impostors
    max_pooling_weight_seconds: float = 2  # of clear view, from which a sighting has full weight in a cluster's mean
    whitening_strength: float = 50  # a direction with 1 / this of the site's variance counts half in an anchor's test
    whitening_prior_person_count: float = 2  # people without a common direction, added to the site's

    # Which sightings a new reference is compared with.
    max_scanned_sightings: int = 20_000  # in its association window; if there are more, the index proposes them
    proposal_query_count: int = 8  # references that query the index
    proposed_crop_count: int = 2000  # for each query

    # When the site model is fitted again.
    site_sample_size: int = 1500  # the latest sightings
    small_site_sample_size: int = 100  # up to which every write refits it
    site_refit_fraction: float = 0.1  # of the sample, that must be new
    site_refit_seconds: float = 60  # of video, the minimum interval on a busy site

    # The transition counts of a busy site, in sightings.
    transition_batch_size: int = 500
    transition_history_size: int = 8000
    transition_half_life: int = 200_000  # so that the statistics adapt after a camera is moved

    # The site model.
    min_sample_weight: float = 0.3  # seconds of clear view, below which a sighting is excluded from the fit
    min_centering_person_count: float = 4  # above which embeddings are centered for names and search
    half_centering_person_count: float = 20  # at which half of the camera's mean is subtracted
    prior_person_count: float = 4  # the number of people whose evidence counts as much as a prior
    prior_match_rate: float = 0.02  # the fraction of pairs that are assumed to match before any is counted
    nominal_match_rate: float = 0.05  # the fraction of matching pairs below which a fixed threshold is raised
    impostor_quantile: float = 0.998  # of negative pairs, at which a model card's association threshold is fitted
    prior_impostor_pair_count: float = 1000  # negative pairs whose evidence counts as much as the model card
    em_iteration_count: int = 10  # of the similarity calibration
    half_reliability_seconds: float = 0.3  # of clear view, at which half of an embedding is noise
    min_new_person_probability: float = 0.1  # a lower bound, for a site that only ever sees the same people
    enrollment_reliability: float = 0.73  # an image's cosine with its person, over a sighting's; from Market-1501
    presence_odds_ratio: float = 100  # by which a name's prior odds rise while the person is known to be present


DEFAULT_CONFIG = AssociationConfig()
