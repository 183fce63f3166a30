"""Recall of the compressed index."""

import numpy as np
import pytest

from gallery.index import ivfpq
from gallery.index.ivfpq import IvfPqIndex
from runtime.common.embeddings import l2_normalize

NO_IDS = np.empty(0, np.int64)


@pytest.mark.parametrize("list_count", [1, 3, 40])
def test_near_duplicates_are_retrieved_with_any_list_count(list_count):
    rng = np.random.default_rng(0)
    embeddings = l2_normalize(rng.normal(size=(4000, 64))).astype(np.float32)
    queries = l2_normalize(embeddings[:50] + rng.normal(0, 0.03, (50, 64))).astype(np.float32)
    index = IvfPqIndex.train_index(embeddings, list_count * ivfpq.EMBEDDINGS_PER_LIST)
    index.add_embeddings(np.arange(len(embeddings)), embeddings)
    assert [index.search(query, 1, None, NO_IDS)[0] for query in queries] == list(range(50))
    assert set(index.search_from_id(queries, 8, 10)) & set(range(50)) == set(range(10, 50))


def test_embeddings_added_after_removal_are_retrieved():
    embeddings = l2_normalize(np.random.default_rng(0).normal(size=(4200, 64))).astype(np.float32)
    index = IvfPqIndex.train_index(embeddings, 3 * ivfpq.EMBEDDINGS_PER_LIST)
    index.add_embeddings(np.arange(4000), embeddings[:4000])
    for step, new_id in enumerate(range(4000, 4200)):
        index.remove_ids(np.arange(3 * step, 3 * step + 3))
        index.add_embeddings(np.array([new_id]), embeddings[[new_id]])
    assert index.search_from_id(embeddings[600:], 1, 0).tolist() == list(range(600, 4200))
