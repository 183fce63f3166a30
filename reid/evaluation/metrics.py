"""CMC and mAP by the Market-1501 protocol."""

from collections.abc import Iterable, Sequence

import numpy as np

from reid.datasets.loaders import Sample
from runtime.common.types import FloatArray

CMC_RANKS = (1, 5, 10, 20)


def score_ranking(
    similarity_rows: Iterable[FloatArray], queries: Sequence[Sample], gallery: Sequence[Sample]
) -> dict[str, float]:
    """Return rank-k accuracy and mAP in percent. Each row has the similarities of a query to the whole `gallery`.

    Gallery samples with both the person and the camera of the query are ignored. A query with no other true match is
    omitted.
    """
    people, cameras = np.array([(sample.person, sample.camera) for sample in gallery]).T
    first_match_ranks = []
    average_precisions = []
    for similarities, query in zip(similarity_rows, queries, strict=True):
        is_same_person = people == query.person
        is_other_camera = cameras[is_same_person] != query.camera
        positives = np.sort(similarities[is_same_person][is_other_camera])[::-1]
        if not len(positives):
            continue
        # Only the negatives that rank above the last positive need sorting. In a tie, the negative ranks first.
        negatives = np.sort(similarities[~is_same_person & (similarities >= positives[-1])])
        positive_counts = np.arange(1, len(positives) + 1)
        negative_counts = len(negatives) - np.searchsorted(negatives, positives)
        ranks = positive_counts + negative_counts
        first_match_ranks.append(ranks[0])
        average_precisions.append(np.mean(positive_counts / ranks))
    fractions = {f"rank-{rank}": np.mean(np.array(first_match_ranks) <= rank) for rank in CMC_RANKS}
    fractions["mAP"] = np.mean(average_precisions)
    return {name: round(100 * float(fraction), 2) for name, fraction in fractions.items()}
