"""Video uploads, their jobs, and corrections of their sightings."""

import re

from playwright.sync_api import expect

from app.demo_data import Trajectory, write_synthetic_video
from tests.app.web.helpers import list_items, upload_videos
from tests.support.processes import wait_until


def test_recording_workflow_from_upload_to_corrections(driver, client, video_directory):
    page = driver.page
    driver.open_route("#/cameras", "Cameras")
    driver.get_button("Upload a recording").click()
    driver.dialog.get_by_label("Video file").set_input_files(
        {"name": "a.mp4", "mimeType": "video/mp4", "buffer": b"no"}
    )
    driver.fill_dialog(Camera="yard", Start="2026-05-17T15:05")
    driver.get_button("Upload", driver.dialog).click()
    expect(driver.dialog.get_by_role("alert")).to_contain_text(re.compile("a.mp4", re.IGNORECASE))
    driver.dialog.get_by_label("Video file").set_input_files(video_directory / "hall.mp4")
    cdp_session = driver.context.new_cdp_session(page)
    network_conditions = {"offline": False, "latency": 0, "downloadThroughput": -1}
    cdp_session.send("Network.enable")
    cdp_session.send("Network.emulateNetworkConditions", network_conditions | {"uploadThroughput": 5000})
    driver.get_button("Upload", driver.dialog).click()
    wait_until(lambda: 0 < driver.dialog.get_by_role("progressbar").evaluate("(bar) => bar.value") < 1)
    cdp_session.send("Network.emulateNetworkConditions", network_conditions | {"uploadThroughput": -1})
    expect(driver.get_region("Recordings").get_by_role("listitem").filter(has_text="yard")).to_contain_text("Done")
    assert list_items(client, "jobs")[0]["start"].startswith("2026-05-17T06:05:00")
    identity_id = upload_videos(client, video_directory, door="door", hall="hall")

    driver.open_route("#/search", "Search")
    sighting_links = page.get_by_role("link", name="Find Person")
    expect(sighting_links).to_have_count(4)
    page.get_by_label("From").fill("2026-05-17T15:01")
    expect(sighting_links).to_have_count(2)
    page.get_by_label("To", exact=True).fill("2026-05-17T15:01")
    expect(sighting_links).to_have_count(1)
    sighting_links.click()
    page.get_by_role("link", name="See path").click()
    rows = driver.get_region("Sightings").get_by_role("listitem")
    expect(rows).to_contain_text([re.compile("15:00:0.*door"), re.compile("15:01:0.*hall"), "yard"])

    expect(driver.get_region("Path")).to_contain_text("Next camerayard")
    plot = page.locator(".plot").bounding_box()
    page.mouse.move(plot["x"] + plot["width"] / 2, plot["y"] + 3)
    page.mouse.down()
    page.mouse.move(plot["x"] + plot["width"], plot["y"] + 3)
    page.mouse.up()
    expect(rows).to_contain_text(["yard"])
    expect(rows).to_have_count(1)
    page.clock.set_fixed_time("2026-05-18T09:00:00+09:00")
    page.get_by_label("At about").fill("15:00")
    expect(page.get_by_label("From")).to_have_value("2026-05-17T14:30")
    expect(rows).to_have_count(3)

    driver.get_button("Confirm", rows.nth(1)).click()
    expect(rows.nth(1)).to_contain_text("Confirmed")
    driver.get_button("Hold", rows.nth(1)).click()
    expect(rows.nth(1)).to_contain_text("On hold")
    (hall_sighting,) = list_items(client, "sightings", camera="hall")
    assert (hall_sighting["origin"], hall_sighting["held"]) == ("user", True)

    driver.get_button("Reject", rows.nth(2)).click()
    driver.submit_dialog("Reject sighting")
    expect(rows).to_have_count(2)
    (rejected_sighting,) = list_items(client, "sightings", camera="yard")
    driver.select_menu_item("More", "Merge with…")
    driver.dialog.get_by_role("button", name=f"Person {rejected_sighting['identity']['id']} ").click()
    driver.submit_dialog("Merge")
    expect(rows).to_have_count(3)
    for index in (0, 1):
        rows.nth(index).get_by_role("checkbox").check()
    driver.get_button("Split off 2 sightings…").click()
    driver.submit_dialog("Split off")
    expect(rows).to_have_count(1)
    assert [sighting["camera"] for sighting in list_items(client, f"identities/{identity_id}/sightings")] == ["yard"]


def test_job_can_be_canceled_resumed_retimed_and_removed(driver, client, tmp_path):
    write_synthetic_video(tmp_path / "yard.mp4", [Trajectory("light-coat", 0, 20)], 20, seed=0)
    driver.open_route("#/cameras", "Cameras")
    fields = {"camera": "yard", "start": "2026-05-17T06:00:07Z"}
    job = client.post("/v1/videos", data=fields, files={"video": (tmp_path / "yard.mp4").read_bytes()}).json()
    client.post(f"/v1/jobs/{job['id']}/cancel")
    row = driver.get_region("Recordings").get_by_role("listitem")
    expect(row).to_contain_text("Its file is kept.")
    driver.get_button("Resume", row).click()
    driver.get_button("Cancel", row).click()
    expect(row).to_contain_text("Cancelled")
    driver.get_button("Resume", row).click()
    expect(row).to_contain_text("Done")

    driver.select_menu_item("More", "Change start time…", row)
    expect(driver.dialog.get_by_label("Start time")).to_have_value("2026-05-17T15:00:07")
    driver.submit_dialog("Change start", Start="2026-05-17T18:30")
    expect(row).to_contain_text("18:30:00")
    assert {sighting["start"][:16] for sighting in client.get("/v1/sightings").json()["items"]} == {"2026-05-17T09:30"}

    driver.select_menu_item("More", "Remove…", row)
    driver.submit_dialog("Remove recording")
    expect(row).to_have_count(0)
    assert client.get("/v1/sightings").json()["items"] == []
