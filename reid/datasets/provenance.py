"""Record in a card which images a model was trained on, to detect when it is later scored on them."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from runtime.model_card import ModelCard

DIGESTS_PER_SET = 32
DIGEST_BYTES = 8


def compute_digests(paths: Iterable[Path]) -> set[str]:
    """Return the hexadecimal BLAKE2b digests of the files at `paths`."""
    return {hashlib.blake2b(path.read_bytes(), digest_size=DIGEST_BYTES).hexdigest() for path in paths}


def sample_training_digests(paths_by_set: Iterable[Sequence[Path]], initial_card: ModelCard) -> list[str]:
    """Return the smallest digests of each set (a bottom-k sketch), and those of the initial model."""
    digests = set(initial_card.training_digests)
    for paths in paths_by_set:
        digests.update(sorted(compute_digests(paths))[:DIGESTS_PER_SET])
    return sorted(digests)


def was_trained_on(card: ModelCard, paths: Iterable[Path]) -> bool:
    """Return whether `paths` include any of the card's sampled images. Re-encoded copies are not recognized."""
    return bool(card.training_digests) and not compute_digests(paths).isdisjoint(card.training_digests)
