"""Duplicates, retries, capture times, preconditions and the audit of searches, through REST."""

import io
import time
from datetime import UTC, datetime, timedelta

import pytest
from PIL import ExifTags, Image

from app.services.capture_time import read_capture_time
from app.timestamps import format_time, parse_time
from tests.app.api.helpers import find_matches, list_all_resources, register_image
from tests.support.factories import HOUR


def get_best_identity(api, jpeg):
    identity_id = find_matches(api, jpeg)[0]["identity"]["id"]
    return api.get(f"/v1/identities/{identity_id}").json()


def build_precondition(identity):
    return {"If-Match": f'"{identity["version"]}"'}


def add_capture_time(jpeg, original_time, offset=None, image_format="JPEG"):
    exif = Image.Exif()
    tags = {ExifTags.Base.DateTimeOriginal: original_time}
    if offset:
        tags[ExifTags.Base.OffsetTimeOriginal] = offset
    exif[ExifTags.IFD.Exif] = tags
    output = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).save(output, image_format, exif=exif.tobytes(), quality=95)
    return output.getvalue()


def test_existing_name_is_refused_unless_the_people_are_known_to_differ(api, jpeg_images):
    ann = register_image(api, jpeg_images["light"], "Zoë", external_id="1").json()
    unnamed_path = f"/v1/identities/{get_best_identity(api, jpeg_images['dark'])['id']}"
    resources_before = list_all_resources(api)
    for response in (
        register_image(api, jpeg_images["light"], "zoe\u0308"),
        api.patch(unnamed_path, json={"name": "Zoë"}),
    ):
        assert response.status_code == 409
        assert (response.json()["code"], response.json()["identity_id"]) == ("name_exists", ann["id"])
    assert list_all_resources(api) == resources_before
    assert api.patch(unnamed_path, json={"name": "Zoë", "external_id": "2"}).status_code == 200
    assert register_image(api, jpeg_images["dark"], "Zoë", allow_duplicate=True).status_code == 201


def test_retry_with_an_idempotency_key_stores_nothing_more(api, jpeg_images):
    def post_image(path, key, **fields):
        return api.post(path, files={"images": jpeg_images["light"]}, data=fields, headers={"Idempotency-Key": key})

    first = post_image("/v1/identities", "first", name="Ann")
    retry = post_image("/v1/identities", "first", name="Ann")
    assert (retry.status_code, retry.json()) == (201, first.json())
    assert post_image("/v1/identities", "first", name="Bea").json()["code"] == "idempotency_key_reused"
    images_path = f"/v1/identities/{first.json()['id']}/images"
    assert [post_image(images_path, "second").status_code for _ in range(2)] == [201, 201]
    assert len(api.get(images_path).json()["items"]) == 2


def test_registered_image_names_sightings_around_its_capture_time(start_app, jpeg_images):
    with start_app() as api:
        capture_time = datetime.now(UTC).replace(microsecond=0) - timedelta(days=2)
        old_jpeg = add_capture_time(jpeg_images["light"], f"{capture_time:%Y:%m:%d %H:%M:%S}", "+00:00")
        ann = register_image(api, old_jpeg).json()
        assert ann["sighting_count"] == 0
        assert parse_time(ann["matching_expires"]) == capture_time.timestamp() + 12 * HOUR

        images_path = f"/v1/identities/{ann['id']}/images"
        sighting_start = api.get("/v1/sightings").json()["items"][0]["start"]
        future = {"taken": format_time(time.time() + HOUR)}
        assert api.post(images_path, files={"images": old_jpeg}, data=future).status_code == 422
        taken = format_time(parse_time(sighting_start) - HOUR)
        assert api.post(images_path, files={"images": old_jpeg}, data={"taken": taken}).json()["sighting_count"] == 2
        image = api.get(images_path).json()["items"][1]
        assert image["taken"] == taken
        assert parse_time(image["created"]) == pytest.approx(time.time(), abs=60)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "HEIF"])
def test_capture_time_is_read_with_its_offset_and_invalid_tags_are_ignored(jpeg_images, image_format):
    def read_time(*tags):
        return read_capture_time(io.BytesIO(add_capture_time(jpeg_images["light"], *tags, image_format=image_format)))

    assert read_time("2024:05:17 15:00:00", "+09:00") == parse_time("2024-05-17T06:00Z")
    assert read_time("2024:05:17 15:00:00") == datetime(2024, 5, 17, 15).timestamp()
    assert read_time("2999:01:01 00:00:00") <= time.time()
    assert [read_time(text) for text in ("0000:00:00 00:00:00", "1970:01:01 00:00:05", "yesterday")] == [None] * 3


def test_write_with_a_stale_version_changes_nothing(api, jpeg_images):
    light = get_best_identity(api, jpeg_images["light"])
    dark = get_best_identity(api, jpeg_images["dark"])
    path = f"/v1/identities/{light['id']}"
    assert api.get(path).headers["ETag"] == build_precondition(light)["If-Match"]
    hall_sighting = api.get("/v1/sightings?camera=hall").json()["items"][0]
    split_identity = api.post(f"{path}/split", json={"sighting_ids": [hall_sighting["id"]]}).json()
    stale_identity = api.get(path).json()
    merged = api.post(
        f"{path}/merge", json={"identity_id": split_identity["id"], "version": split_identity["version"]}
    ).json()

    resources_before = list_all_resources(api)
    headers = build_precondition(stale_identity)
    dark_path = f"/v1/identities/{dark['id']}"
    responses = [
        api.delete(path, headers=headers),
        api.delete(dark_path, params={"include": f"{stale_identity['id']}:{stale_identity['version']}"}),
        api.patch(path, json={"name": "Ann"}, headers=headers),
        api.post(f"{path}/hold", json={"held": False}, headers=headers),
        api.post(f"{path}/split", json={"sighting_ids": [hall_sighting["id"]]}, headers=headers),
        api.post(f"{path}/merge", json={"identity_id": dark["id"]}, headers=headers),
        api.post(
            f"{dark_path}/merge", json={"identity_id": stale_identity["id"], "version": stale_identity["version"]}
        ),
    ]
    for response in responses:
        assert (response.status_code, response.json()["code"]) == (412, "precondition_failed")
    assert list_all_resources(api) == resources_before

    named = api.patch(path, json={"name": "Ann"}, headers=build_precondition(merged)).json()
    api.post(f"{path}/split", json={"sighting_ids": [hall_sighting["id"]]})
    headers = build_precondition(named)
    assert api.patch(path, json={"name": "Ann Lee"}, headers=headers).status_code == 200
    assert api.patch(path, json={"name": "Anne"}, headers=headers).status_code == 412
    assert api.post(f"{path}/unregister", headers=headers).status_code == 412
    assert api.delete(path, headers=build_precondition(api.get(path).json())).status_code == 204


def test_erasure_includes_the_chosen_candidates(api, jpeg_images):
    dark = get_best_identity(api, jpeg_images["dark"])
    path = f"/v1/identities/{register_image(api, jpeg_images['light']).json()['id']}"
    hall_sighting = api.get("/v1/sightings?camera=hall").json()["items"][0]
    split_identity = api.post(f"{path}/split", json={"sighting_ids": [hall_sighting["id"]]}).json()
    candidates = api.get(f"{path}/candidates").json()["items"]
    assert [(candidate["identity"], candidate["confident"]) for candidate in candidates] == [
        (split_identity, True),
        (dark, False),
    ]
    assert (
        api.delete(path, params={"include": f"{split_identity['id']}:{split_identity['version']}"}).status_code == 204
    )
    assert [match["identity"]["id"] for match in find_matches(api, jpeg_images["light"])] == [dark["id"]]
    assert len(api.get("/v1/audit?action=erase").json()["items"]) == 2


def test_audit_log_separates_the_search_target_from_the_other_results(start_app, jpeg_images):
    with start_app() as api:
        best_match, runner_up = find_matches(api, jpeg_images["light"])
        sighting_id = runner_up["sightings"][0]["id"]
        api.post("/v1/search", data={"sighting_id": sighting_id})
        entries = api.get("/v1/audit?action=search_for").json()["items"]
    assert [(entry["identity_id"], entry["subject"]) for entry in entries] == [
        (runner_up["identity"]["id"], f"sighting {sighting_id}"),
        (best_match["identity"]["id"], "photo"),
    ]
