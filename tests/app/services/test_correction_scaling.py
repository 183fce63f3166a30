"""The cost of corrections on identities with many sightings."""

from contextlib import closing

import numpy as np
import sqlalchemy as sa

from gallery.records import Sighting
from gallery.repositories.people import identities
from gallery.repositories.people import sightings as sighting_repository
from gallery.repositories.people.overlaps import find_concurrent_pair
from tests.support.factories import (
    ANN,
    make_identity_service,
    make_sighting_update,
    open_gallery,
)
from tracking.association.site.site_model import SiteModel


def count_merge_and_naming_work(directory, sighting_count, monkeypatch):
    """Return SQLite's instructions, in hundreds, and the centered embeddings for a merge and for naming its result."""
    counts = np.zeros(2)
    center_embeddings = SiteModel.center_embeddings

    def count_instructions():
        counts[0] += 1

    def count_embeddings(site_model, items):
        counts[1] += len(items)
        return center_embeddings(site_model, items)

    def install_counter(connection):
        connection.connection.driver_connection.set_progress_handler(count_instructions, 100)

    with closing(open_gallery(directory)) as gallery, monkeypatch.context() as patch:
        with gallery.write_transaction() as connection:
            identity_ids = identities.create_unnamed_identities(connection, 2)
            for parity, identity_id in enumerate(identity_ids):
                updates = [
                    make_sighting_update(f"{parity} {index}", ANN, start=20 * index + 10 * parity)
                    for index in range(sighting_count)
                ]
                upserted_sightings = sighting_repository.upsert_sightings(connection, updates)
                assignments = [
                    sighting_repository.IdentityAssignment(sighting, identity_id, 1) for sighting in upserted_sightings
                ]
                sighting_repository.apply_assignments(connection, assignments)
            sa.event.listen(connection.engine, "begin", install_counter)
        patch.setattr(SiteModel, "center_embeddings", count_embeddings)
        service = make_identity_service(gallery)
        service.merge_identities(*identity_ids)
        assert service.update_identity(identity_ids[0], name="Ann").sighting_count == 2 * sighting_count
    return counts


def test_merge_and_naming_work_grows_linearly(tmp_path, monkeypatch):
    small_counts = count_merge_and_naming_work(tmp_path / "small", 150, monkeypatch)
    large_counts = count_merge_and_naming_work(tmp_path / "large", 1500, monkeypatch)
    assert small_counts.min() > 0
    assert (large_counts <= 15 * small_counts).all(), large_counts / small_counts


def test_concurrent_pair_agrees_with_pairwise_comparison():
    generator = np.random.default_rng(0)

    def make_sighting(sighting_id):
        start = int(generator.integers(40))
        end = start + int(generator.integers(6))
        camera = str(generator.integers(2))
        is_open = generator.random() < 0.1
        return Sighting(sighting_id, "", camera, start, end, is_open, ANN, 1, 1, None, None, "user", False)

    def has_time_overlap(left, right):
        return (
            left.camera == right.camera
            and (left.start <= right.end or right.open)
            and (right.start <= left.end or left.open)
        )

    outcomes = set()
    for _ in range(300):
        first = [make_sighting(index) for index in range(3)]
        second = [make_sighting(index) for index in range(3, 6)]
        expected = {(left.id, right.id) for left in first for right in second if has_time_overlap(left, right)}
        assert find_concurrent_pair(first, second) in (expected or {None})
        outcomes.add(bool(expected))
    assert outcomes == {True, False}
