"""Search, registration, sightings, exports and input validation, through REST."""

import csv
import html
import io
import json
from datetime import datetime, timedelta, timezone

from app.demo_data import load_person_crop, render_background
from runtime.common.images import decode_image, encode_jpeg
from tests.app.api.helpers import find_matches, list_all_resources, register_image, search_by_image
from tests.support.processes import find_free_port

HOSTILE_NAMES = ["<script>alert(1)</script>", "=1+1", "../x", '@a,"b"', "a;=1+1", "100%_Ünï"]


def test_search_by_crop_returns_sightings_on_both_cameras(api, jpeg_images):
    (person,) = search_by_image(api, jpeg_images["light"])
    best_match, runner_up = person["matches"]
    assert best_match["score"] > runner_up["score"]
    assert (best_match["confident"], runner_up["confident"]) == (True, False)
    assert {sighting["camera"] for sighting in best_match["sightings"]} == {"door", "hall"}
    sighting = best_match["sightings"][0]
    assert api.get(f"/v1/sightings/{sighting['id']}").json() == sighting
    crop_response = api.get(sighting["crop_urls"][-1])
    assert crop_response.headers["cache-control"] == "no-store"
    assert decode_image(api.get(sighting["frame_url"]).content, "frame").shape == (270, 480, 3)
    assert find_matches(api, crop_response.content)[0]["identity"] == best_match["identity"]
    sighting_result = api.post("/v1/search", data={"sighting_id": sighting["id"]}).json()
    assert sighting_result["people"][0]["matches"][0]["identity"] == best_match["identity"]


def test_search_by_scene_returns_matches_for_each_person(api, jpeg_images):
    light_identity = find_matches(api, jpeg_images["light"])[0]["identity"]
    dark_identity = find_matches(api, jpeg_images["dark"])[0]["identity"]
    people = search_by_image(api, jpeg_images["street"])
    fully_visible_people = [person for person in people if 20 < person["box"][0] < 400]
    assert [person["matches"][0]["identity"] for person in fully_visible_people] == [light_identity, dark_identity]
    (selected_person,) = search_by_image(api, jpeg_images["street"], box="[222, 405, 345, 860]", k=1)
    assert [match["identity"] for match in selected_person["matches"]] == [dark_identity]
    assert search_by_image(api, encode_jpeg(render_background(0))) == []


def test_search_applies_camera_time_and_score_filters(api, jpeg_images):
    (match,) = find_matches(api, jpeg_images["dark"], camera="hall")
    assert [sighting["camera"] for sighting in match["sightings"]] == ["hall"]
    assert not match["confident"]
    start = datetime.fromisoformat(match["sightings"][0]["start"]).astimezone(timezone(timedelta(hours=2)))
    time_before_start = (start - timedelta(seconds=1)).isoformat()
    assert find_matches(api, jpeg_images["dark"], camera="hall", until=time_before_start) == []
    assert len(api.get(f"/v1/sightings?camera=hall&since={time_before_start}").json()["items"]) == 1
    assert find_matches(api, jpeg_images["dark"], min_score=0.999) == []


def test_monochrome_query_matches_but_is_never_confident(api, jpeg_images):
    monochrome_jpeg = encode_jpeg(load_person_crop("light-coat")[..., [1, 1, 1]])
    color_match = find_matches(api, jpeg_images["light"])[0]
    monochrome_match = find_matches(api, monochrome_jpeg)[0]
    assert monochrome_match["identity"] == color_match["identity"]
    assert (color_match["confident"], monochrome_match["confident"]) == (True, False)


def test_registration_names_only_the_matching_sightings(api, jpeg_images):
    unnamed_id = find_matches(api, jpeg_images["light"])[0]["identity"]["id"]
    metadata = json.dumps({"team": "red"})
    response = register_image(api, jpeg_images["light"], " Zoë ", external_id="badge-7", metadata=metadata)
    assert response.status_code == 201
    identity = response.json()
    assert (identity["name"], identity["metadata"], identity["sighting_count"]) == ("Zoë", {"team": "red"}, 2)
    assert identity["first_seen"] < identity["last_seen"]
    best_match, runner_up = find_matches(api, jpeg_images["light"])
    assert best_match["identity"] == {"id": identity["id"], "name": "Zoë"}
    assert best_match["confident"]
    assert runner_up["identity"]["name"] is None
    assert api.get(f"/v1/identities/{unnamed_id}").json() == identity
    assert api.get("/v1/identities", params={"external_id": "badge-7"}).json()["items"] == [identity]
    assert register_image(api, jpeg_images["dark"], external_id="badge-7").status_code == 409

    images_path = f"/v1/identities/{identity['id']}/images"
    assert api.post(images_path, files={"images": jpeg_images["light"]}).status_code == 201
    assert [api.get(image["url"]).status_code for image in api.get(images_path).json()["items"]] == [200, 200]


def test_registration_from_an_image_of_several_people_requires_a_box(api, jpeg_images):
    response = register_image(api, jpeg_images["street"])
    assert (response.status_code, response.json()["code"]) == (422, "several_people")
    box = next(box for box in response.json()["boxes"] if 200 < box[0] < 250)
    assert register_image(api, jpeg_images["street"], box=json.dumps(box)).json()["sighting_count"] == 1
    assert register_image(api, encode_jpeg(render_background(0))).json()["code"] == "no_person"


def test_naming_confirms_sightings_and_erasure_removes_them(api, jpeg_images):
    match = find_matches(api, jpeg_images["light"])[0]
    path = f"/v1/identities/{match['identity']['id']}"
    assert api.patch(path, json={"name": "Ann"}).json()["name"] == "Ann"
    assert api.patch(path, json={"metadata": {"a": 1}}).json()["name"] == "Ann"
    assert [sighting["origin"] for sighting in api.get(f"{path}/sightings").json()["items"]] == ["user", "user"]
    assert api.delete(path).status_code == 204
    sighting = match["sightings"][0]
    assert {api.get(url).status_code for url in (path, sighting["frame_url"], *sighting["crop_urls"])} == {404}
    assert [match["confident"] for match in find_matches(api, jpeg_images["light"])] == [False]


def test_confirmation_sets_origin_user_only_for_the_current_identity(api, jpeg_images):
    ann_id = register_image(api, jpeg_images["light"]).json()["id"]
    sighting = api.get(f"/v1/identities/{ann_id}/sightings").json()["items"][0]
    path = f"/v1/sightings/{sighting['id']}"
    unnamed_id = api.get("/v1/identities", params={"named": False}).json()["items"][0]["id"]
    assert api.post(f"{path}/confirm", json={"identity_id": unnamed_id}).status_code == 409
    confirmed = api.post(f"{path}/confirm", json={"identity_id": ann_id}).json()
    assert (sighting["origin"], confirmed["origin"], confirmed["identity"]["id"]) == ("automatic", "user", ann_id)
    assert api.patch(path, json={"held": True}).json()["held"]


def test_pages_concatenate_to_the_full_list(api):
    first_page = api.get("/v1/sightings", params={"limit": 2}).json()
    second_page = api.get("/v1/sightings", params={"limit": 2, "cursor": first_page["next"]}).json()
    assert second_page["next"] is None
    assert first_page["items"] + second_page["items"] == api.get("/v1/sightings").json()["items"]


def test_names_are_escaped_in_exports_and_literal_in_filters(api, jpeg_images):
    register_image(api, jpeg_images["dark"], "100 other")
    identity_id = register_image(api, jpeg_images["light"]).json()["id"]
    path = f"/v1/identities/{identity_id}"
    for name in HOSTILE_NAMES:
        assert api.patch(path, json={"name": name}).json()["name"] == name
        csv_text = api.get(f"{path}/export.csv").content.decode("utf-8-sig")
        rows = list(csv.DictReader(io.StringIO(csv_text)))
        assert [row["camera"] for row in rows] == ["door", "hall"]
        assert rows[0]["name"].replace("'", "") == name
        assert not any(cell.startswith(tuple("=+-@")) for cell in rows[0]["name"].split(";")), name

        report = api.get(f"{path}/report.html")
        assert "<script" not in report.text
        assert name in html.unescape(report.text)
        assert report.text.count('src="') == report.text.count('src="data:') == 3
        assert report.headers["content-disposition"] == f'attachment; filename="identity-{identity_id}.html"'

        matching_identities = api.get("/v1/identities", params={"containing": name[:6].upper()}).json()["items"]
        assert [identity["id"] for identity in matching_identities] == [identity_id], name


def test_invalid_request_reports_its_cause_and_changes_nothing(api, jpeg_images, video_directory):
    resources_before = list_all_resources(api)
    valid_upload = ("a.jpg", jpeg_images["light"])
    mixed_uploads = [("images", valid_upload), ("images", ("b.jpg", b"text"))]
    unreachable_url = f"rtsp://u:secret@127.0.0.1:{find_free_port()}/a"
    video_path = video_directory / "door.mp4"
    for expected_cause, response in [
        ("notes.txt is not an image", api.post("/v1/search", files={"image": ("notes.txt", b"hello")})),
        ("damaged", api.post("/v1/search", files={"image": jpeg_images["light"][:3000]})),
        ("either an image or a sighting_id", api.post("/v1/search")),
        ("k:", api.post("/v1/search", files={"image": valid_upload}, data={"k": 0})),
        ("camra", api.post("/v1/search", files={"image": valid_upload}, data={"camra": "door"})),
        ("four numbers", api.post("/v1/search", files={"image": valid_upload}, data={"box": "1,2,3"})),
        ("box must cover", api.post("/v1/search", files={"image": valid_upload}, data={"box": "5000,0,6000,90"})),
        ("not a time", api.get("/v1/sightings", params={"since": "yesterday"})),
        ("b.jpg is not an image", api.post("/v1/identities", files=mixed_uploads, data={"name": "Ann"})),
        ("name", register_image(api, valid_upload, "  ")),
        ("metadata", register_image(api, valid_upload, metadata="[1]")),
        ("metadata", register_image(api, valid_upload, metadata='{"a": NaN}')),
        ("nested", register_image(api, valid_upload, metadata='{"a":' * 30 + "1" + "}" * 30)),
        ("name", api.patch("/v1/identities/1", json={"name": None})),
        ("no identity 999", api.delete("/v1/identities/999")),
        ("id", api.get(f"/v1/crops/{2**64}")),
        ("refused", api.post("/v1/cameras", json={"name": "a", "url": unreachable_url})),
        ("name", api.post("/v1/cameras", json={"url": unreachable_url})),
        ("rtsp://", api.post("/v1/cameras", json={"name": "a", "url": str(video_path)})),
        ("rtsp://", api.post("/v1/cameras", json={"name": "a", "url": f"file://{video_path}", "paused": True})),
        ("no camera", api.patch("/v1/cameras/nowhere", json={"paused": True})),
    ]:
        assert response.status_code in (404, 422), expected_cause
        assert expected_cause in response.json()["message"]
        assert response.json()["code"]
        assert "secret" not in response.text
    assert list_all_resources(api) == resources_before
