"""Exporting confirmed sightings as a training data set."""

import pytest

from app.cli.datasets import export_confirmed_sightings
from gallery.records import NO_FILTER, Page
from gallery.repositories import audit_log
from reid.datasets.loaders import ReidDatasetConfig, read_split
from runtime.common.errors import UserError
from tests.support.factories import (
    ANN,
    BOB,
    get_names_by_key,
    get_sightings_by_key,
    make_identity_service,
    make_sighting_update,
    store_updates,
)


def test_export_holds_only_confirmed_sightings_and_is_audited(gallery, store_url, tmp_path):
    output_directory = tmp_path / "exports/site"
    store_updates(
        gallery,
        make_sighting_update("a", ANN, "../door"),
        make_sighting_update("b", ANN, "hall", 10),
        make_sighting_update("unnamed", BOB),
    )
    with pytest.raises(UserError, match="no confirmed sightings"):
        export_confirmed_sightings(output_directory, tmp_path / "gallery", store_url)
    assert list(output_directory.parent.iterdir()) == []

    ann = make_identity_service(gallery).update_identity(get_sightings_by_key(gallery)["a"].identity_id, name="Ann")
    store_updates(gallery, make_sighting_update("automatic", ANN, "yard", 20))
    assert get_names_by_key(gallery)["automatic"] == "Ann"
    export_confirmed_sightings(output_directory, tmp_path / "gallery", store_url)
    samples = read_split(ReidDatasetConfig(layout="folders", directory=output_directory), "train")
    assert {sample.path.read_bytes() for sample in samples} == {b"crop of a", b"crop of b"}
    assert {(sample.person, sample.camera) for sample in samples} == {(str(ann.id), "c1"), (str(ann.id), "c2")}
    with gallery.read_transaction() as connection:
        entries = audit_log.list_entries(connection, Page(), NO_FILTER, action="export_dataset")
    assert [entry.identity_id for entry in entries] == [ann.id]
    with pytest.raises(UserError, match="exists already"):
        export_confirmed_sightings(output_directory, tmp_path / "gallery", store_url)
