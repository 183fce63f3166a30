"""The query for the recent sightings of given identities, which a merge runs for each batch."""

from contextlib import closing

import sqlalchemy as sa

from gallery.records import SightingFilter
from gallery.repositories.people import sightings
from tests.support.factories import ANN, BOB, make_sighting_update, open_gallery, store_updates


def list_recent_keys(connection, identity_id):
    recent_sightings = sightings.list_recent_sightings(connection, SightingFilter(None, 10, 35), 2, [identity_id])
    return [sighting.key for sighting in recent_sightings]


def test_recent_sightings_are_limited_by_identity_time_and_count(gallery):
    updates = [make_sighting_update(str(start), ANN, start=start) for start in range(0, 50, 10)]
    first_sighting, *_ = store_updates(gallery, *updates, make_sighting_update("other", BOB, "hall", 31))
    with gallery.read_transaction() as connection:
        assert list_recent_keys(connection, first_sighting.identity_id) == ["30", "20"]


def test_recent_sightings_are_selected_from_a_covering_index(tmp_path):
    statements = []
    with closing(open_gallery(tmp_path)) as gallery, gallery.read_transaction() as connection:
        sa.event.listen(connection, "before_cursor_execute", lambda *arguments: statements.append(arguments[2:4]))
        list_recent_keys(connection, 1)
        statement, parameters = statements[-1]
        plan = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", parameters).all()
    assert "COVERING INDEX ix_sightings_identity" in str(plan)
