"""The live view and camera management, with RTSP cameras."""

import re
from itertools import chain
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.app.web.helpers import list_items, wait_for_sightings_to_close
from tests.e2e.helpers import get_match_cameras
from tests.support.processes import wait_until


def test_identity_workflow_from_first_sign_in_to_erasure(create_driver, deployment, client, jpeg_images):
    driver = create_driver()
    page = driver.page
    page.goto(deployment.sign_in_url)
    expect(page.get_by_text("No cameras yet")).to_be_visible()
    assert "sign-in" not in page.url

    driver.get_button("Add camera").click()
    driver.fill_dialog(Name="door", Address=f"{deployment.rtsp_url}/nothing-here")
    driver.get_button("Connect", driver.dialog).click()
    expect(driver.dialog.get_by_role("alert")).to_contain_text("404")
    driver.submit_dialog("Connect", Address=f"{deployment.rtsp_url}/door")
    driver.get_button("Add camera").click()
    driver.submit_dialog("Connect", Name="hall", Address=f"{deployment.rtsp_url}/hall")
    for camera in ("door", "hall"):
        expect(page.get_by_role("figure", name=camera).locator("img")).to_be_visible()

    def is_matched_on_both_cameras():
        matches = client.post("/v1/search", files={"image": jpeg_images["light"]}).json()["people"][0]["matches"]
        return matches and matches[0]["confident"] and len(get_match_cameras(matches[0])) == 2

    wait_until(lambda: list_items(client, "sightings", camera="hall") and is_matched_on_both_cameras())
    page.get_by_role("link", name="Search").click()
    driver.upload_images(driver.get_button("Choose a photo"), jpeg_images["light"])
    page.get_by_role("link", name="See path").first.click()

    driver.get_button("Name this person").click()
    expect(driver.dialog).to_contain_text("Naming confirms every sighting below")
    expect(driver.dialog.get_by_role("figure").filter(has_text="hall").first).to_be_visible()
    driver.submit_dialog("Confirm and name", Name="Ann Lee")
    expect(driver.title).to_have_text("Ann Lee")
    for camera in ("door", "hall"):
        expect(driver.get_region("Path").get_by_role("button", name=f"{camera}, Today").first).to_be_visible()
    route = page.evaluate("location.hash")

    other_driver = create_driver().sign_in(deployment.api_key)
    expect(other_driver.page.get_by_role("button", name="Find Ann Lee").first).to_be_visible()
    other_driver.dispatch_image_event("drop", jpeg_images["light"])
    expect(other_driver.page.get_by_role("heading", name="Ann Lee", exact=True)).to_be_visible()
    driver.get_button("Watch").click()
    for user in (driver, other_driver):
        expect(user.page.get_by_role("alert").filter(has_text="Possibly Ann Lee").first).to_be_visible()
    driver.open_route("#/alerts", "Alerts")
    expect(driver.get_region("Recent alerts")).to_contain_text("Ann Lee")
    expect(driver.get_region("Watchlist")).to_contain_text("Ann Lee")

    driver.open_route(route, "Ann Lee")
    client.patch("/v1/cameras/door", json={"paused": True})  # A new sighting would fail the precondition.
    client.patch("/v1/cameras/hall", json={"paused": True})
    wait_for_sightings_to_close(client)
    driver.select_menu_item("More", "Erase…")
    driver.submit_dialog("Erase for good")
    for user in (driver, other_driver):
        expect(user.page.locator("body")).not_to_contain_text("Ann Lee")
    expect(other_driver.get_button("Choose a photo")).to_be_visible()
    expect(other_driver.page.get_by_alt_text("The person in your photo")).to_have_count(0)
    assert list_items(client, "identities", named=True) == list_items(client, "alerts") == []
    assert deployment.api_key not in page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")

    late_driver = create_driver()
    late_driver.page.goto(deployment.sign_in_url)
    expect(late_driver.main).to_contain_text("That link has been used")


def test_live_camera_workflow_from_box_search_to_removal(driver, deployment, client):
    page = driver.page
    name = "<b>..\\x?#%"
    client.post("/v1/cameras", json={"name": name, "url": f"{deployment.rtsp_url}/door"})
    driver.open_route("#/cameras", "Cameras")
    driver.open_route("#/live", "Live")
    expect(page.get_by_role("figure", name=name)).to_contain_text(name)
    page.get_by_role("figure", name=name).get_by_role("button", name="Find Person").first.dispatch_event("click")
    page.get_by_role("link", name="See path").first.click()
    expect(driver.get_region("Path")).to_contain_text(name)

    # A person without a sighting is searched by the preview image, which here is half the size of the frame.
    path = f"/v1/cameras/{quote(name, safe='')}"
    preview = wait_until(lambda: (body := client.get(f"{path}/view").json())["people"] and body)
    box = preview["people"][0]["box"]
    untracked_person = {"box": [2 * coordinate for coordinate in box], "sighting_id": None, "identity": None}
    page.route(
        "**/view",
        lambda route: route.fulfill(json=preview | {"width": 1280, "height": 720, "people": [untracked_person]}),
    )
    driver.open_route("#/live", "Live")
    with page.expect_response("**/v1/search") as search_response:
        driver.get_button("Find this person").click()
    assert search_response.value.json()["people"][0]["box"] == pytest.approx(box, abs=15)
    page.unroute("**/view")

    driver.open_route("#/cameras", "Cameras")
    driver.get_button("Areas to ignore").click()
    canvas = page.get_by_role("application")
    size = canvas.bounding_box()
    for x, y in [(0.1, 0.1), (0.4, 0.1), (0.4, 0.9), (0.1, 0.1)]:
        canvas.click(position={"x": x * size["width"], "y": y * size["height"]})
    for key in ["ArrowRight", "Space", "ArrowRight", "Space", "ArrowDown", "Space", "Enter"]:
        page.keyboard.press(key)
    driver.submit_dialog("Save areas")
    mouse_region, keyboard_region = client.get(path).json()["ignore"]
    assert list(chain(*mouse_region)) == pytest.approx([0.1, 0.1, 0.4, 0.1, 0.4, 0.9], abs=0.01)
    assert list(chain(*keyboard_region)) == pytest.approx([0.15, 0.1, 0.2, 0.1, 0.2, 0.15], abs=0.01)

    driver.select_menu_item("More", "Pause")
    expect(driver.get_region("Streams")).to_contain_text("Paused")
    driver.select_menu_item("More", "Remove…")
    driver.submit_dialog("Remove camera")
    assert list_items(client, "cameras") == []


def test_only_visible_tiles_request_frames(driver):
    page = driver.page
    requested_indices = []
    health = {"state": "live", "url": "", "reason": None, "fps": 1, "delay": 0, "ignore": []}
    cameras = [health | {"name": f"camera-{index:03}"} for index in range(200)]
    page.route("**/v1/cameras", lambda route: route.fulfill(json={"items": cameras}))

    def respond_without_frame(route):
        requested_indices.append(int(re.search(r"camera-(\d+)/view", route.request.url)[1]))
        route.fulfill(status=409, json={"code": "no_picture", "message": "none"})

    page.route("**/view", respond_without_frame)
    page.reload()
    expect(page.get_by_role("figure")).to_have_count(200)
    wait_until(lambda: page.title() and requested_indices.count(0) >= 2)  # Handlers run only during Playwright calls.
    assert max(requested_indices) < 20
    with page.expect_request("**/camera-199/view"):
        page.get_by_label("Find a camera").fill("199")
    expect(page.get_by_role("figure")).to_have_count(1)


def test_region_editor_preserves_concurrent_changes(driver, deployment, client):
    client.post("/v1/cameras", json={"name": "door", "url": f"{deployment.rtsp_url}/door", "paused": True})
    driver.open_route("#/cameras", "Cameras")
    driver.get_button("Areas to ignore").click()
    for x, y in ((50, 50), (200, 50), (200, 200)):
        driver.dialog.get_by_role("application").click(position={"x": x, "y": y})
    other_region = [[0.7, 0.7], [1, 0.7], [1, 1]]
    client.patch("/v1/cameras/door", json={"ignore": [other_region]})
    driver.get_button("Save areas", driver.dialog).click()
    expect(driver.dialog.get_by_role("alert")).to_contain_text("Someone else has changed these areas")
    assert client.get("/v1/cameras/door").json()["ignore"] == [other_region]
    driver.submit_dialog("Save areas")
    regions = client.get("/v1/cameras/door").json()["ignore"]
    assert (len(regions), regions[0]) == (2, other_region)
