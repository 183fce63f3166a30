"""Cameras, live previews, ignore regions, metrics and video uploads, through REST."""

from base64 import b64decode
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from runtime.common.images import decode_image
from tests.app.api.helpers import register_image
from tests.e2e.helpers import add_cameras
from tests.support.processes import find_free_port, run_rtsp_server, run_service, wait_until

MJPEG_BOUNDARY = b"--frame\r\n"


def upload_video(api, content, file_name="a.mp4", **fields):
    form = {"camera": "yard", "start": "2027-01-04T15:00+01:00"} | fields
    return api.post("/v1/videos", files={"video": (file_name, content)}, data=form)


def wait_for_job(api, job_id):
    wait_until(lambda: api.get(f"/v1/jobs/{job_id}").json()["state"] in ("done", "failed"))
    return api.get(f"/v1/jobs/{job_id}").json()


def read_first_mjpeg_frame(client, path):
    content = b""
    with client.stream("GET", path) as response:
        for chunk in response.iter_bytes():
            content += chunk
            if content.count(MJPEG_BOUNDARY) >= 2:
                break
    first_part = content.split(MJPEG_BOUNDARY)[1]
    _, _, jpeg = first_part.partition(b"\r\n\r\n")
    return decode_image(jpeg, "frame")


def test_paused_camera_is_stored_without_a_connection_check(api):
    camera = {"name": "Süd 1", "url": f"rtsp://u:secret@127.0.0.1:{find_free_port()}/a", "paused": True}
    response = api.post("/v1/cameras", json=camera)
    assert (response.status_code, response.json()["state"]) == (201, "paused")
    assert "secret" not in response.text
    assert api.post("/v1/cameras", json=camera).status_code == 409
    assert api.patch("/v1/cameras/Süd 1", json={"paused": False}).json()["state"] in ("connecting", "offline")


def test_uploaded_video_is_tracked_at_its_start_time_and_then_deleted(api, video_directory):
    video_path = video_directory / "door.mp4"
    job = wait_for_job(api, upload_video(api, video_path.read_bytes(), "../../x.mp4").json()["id"])
    assert (job["state"], job["frames"], job["progress"], job["message"]) == ("done", 70, 1, None)
    sightings = api.get("/v1/sightings", params={"camera": "yard"}).json()["items"]
    assert [sighting["start"].startswith("2027-01-04T14:00:0") for sighting in sightings] == [True, True]

    playlist_response = upload_video(api, f"ffconcat version 1.0\nfile {video_path}\n".encode(), "list.mp4")
    assert playlist_response.json()["code"] == "not_a_video"
    assert "list.mp4" in playlist_response.text
    assert "uploads" not in playlist_response.text
    assert upload_video(api, b"", start="2300-01-01").status_code == 422
    wait_until(lambda: not list(Path("data/uploads").iterdir()))
    assert [listed_job["id"] for listed_job in api.get("/v1/jobs").json()["items"]] == [job["id"]]


def test_live_camera_has_previews_ignore_regions_and_metrics(video_directory, jpeg_images):
    port = find_free_port()
    with run_rtsp_server(port, [video_directory / "door.mp4"]), run_service("serve") as (_, client):

        def list_visible_people():
            return client.get("/v1/cameras/door/view").json().get("people", [])

        register_image(client, jpeg_images["light"])
        add_cameras(client, port, ["door"])
        wait_until(lambda: any((person["identity"] or {}).get("name") == "Ann" for person in list_visible_people()))
        view = client.get("/v1/cameras/door/view").json()
        _, _, base64_jpeg = view["image"].partition(",")
        assert decode_image(b64decode(base64_jpeg), "view").shape == (view["height"], view["width"], 3)
        assert read_first_mjpeg_frame(client, "/v1/cameras/door/live").shape == (360, 640, 3)

        left_half = [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]
        assert client.patch("/v1/cameras/door", json={"ignore": [left_half]}).json()["ignore"] == [left_half]
        wait_until(lambda: not list_visible_people())
        center_columns = []

        def collect_center_columns():
            center_columns.extend((person["box"][0] + person["box"][2]) / 2 for person in list_visible_people())
            return len(center_columns) > 30

        wait_until(collect_center_columns)
        assert min(center_columns) >= 320

        families = text_string_to_metric_families(client.get("/metrics").text)
        values = {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }
        assert values["crosscam_camera_up", "door"] == 1
        assert values["crosscam_request_seconds_count", "register", "201"] == 1
        client.patch("/v1/cameras/door", json={"paused": True})
        wait_until(lambda: client.get("/v1/cameras/door/view").status_code == 409)
