"""Which updates of stored sightings trigger reassociation."""

import pytest

from tests.support.factories import ANN, make_sighting_update
from tracking.association.config import DEFAULT_CONFIG
from tracking.association.reassociation_policy import ReassociationPolicy


def test_regular_write_reassociates_every_update():
    policy = ReassociationPolicy(DEFAULT_CONFIG, update_count=100)
    assert policy.should_reassociate(make_sighting_update("a", ANN, end=6, is_open=True), previous_end=5)


@pytest.mark.parametrize(
    ("previous_end", "end", "is_open", "expected"),
    [(1, 2, True, False), (3, 4, True, True), (4, 14, True, False), (29, 30, True, True), (4, 5, False, True)],
)
def test_bulk_write_reassociates_only_closed_sightings_and_duration_steps(previous_end, end, is_open, expected):
    policy = ReassociationPolicy(DEFAULT_CONFIG, update_count=101)
    update = make_sighting_update("a", ANN, start=1000, end=1000 + end, is_open=is_open)
    assert policy.should_reassociate(update, 1000 + previous_end) == expected
