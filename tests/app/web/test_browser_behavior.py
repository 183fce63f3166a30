"""Escaping, roles, keyboard access, reverse proxies and the same-origin policy."""

import csv
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import expect

from tests.app.web.helpers import list_items, register_identity, upload_videos
from tests.support.processes import find_free_port, wait_until

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>"


def test_markup_in_names_renders_as_text_without_overflow(create_driver, deployment, client, video_directory):
    driver = create_driver(viewport={"width": 360, "height": 720}).sign_in(deployment.api_key)
    page = driver.page
    camera = "<script>alert(3)<img src=x>"
    identity_id = upload_videos(client, video_directory, door=camera, hall="=1+1")
    client.post("/v1/cameras", json={"name": camera, "url": f"{deployment.rtsp_url}/door", "paused": True})
    driver.open_route(f"#/people/{identity_id}", f"Person {identity_id}")
    driver.get_button("Name this person").click()
    driver.fill_dialog(Name="Ann")
    assert driver.measure_horizontal_overflow() == 0
    driver.submit_dialog("Confirm and name")
    for name in ("../x", "=1+1", "W" * 200, MARKUP):
        driver.select_menu_item("More", "Rename…")
        driver.submit_dialog("Save name", Name=name)
        expect(driver.title).to_have_text(name)
        assert driver.measure_horizontal_overflow() == 0
        file_name, text = driver.download_export("Sightings as CSV")
        assert file_name == f"identity-{identity_id}.csv"
        assert {row["name"] for row in csv.DictReader(text.splitlines())} == {name.replace("=1", "'=1")}
    report = driver.download_export("Report with pictures")[1]
    assert "&lt;script&gt;alert(1)" in report
    assert "<script" not in report

    sighting_id = list_items(client, "sightings", camera="=1+1")[0]["id"]
    client.patch(f"/v1/identities/{identity_id}", json={"watched": True})
    views = {"live": camera, "search": MARKUP, "people": MARKUP, "alerts": MARKUP, "cameras": camera, "admin": camera}
    for route, text in (views | {f"search?sighting={sighting_id}": MARKUP}).items():
        driver.open_route(f"#/{route}", route.partition("?")[0].title())
        expect(driver.main).to_contain_text(text)
        assert driver.measure_horizontal_overflow() == 0, route
        assert page.locator("body script, img[src=x]").count() == 0

    driver.open_route("#/cameras", "Cameras")
    driver.get_button("Add camera").click()
    driver.fill_dialog(Name="../x", Address=f"{deployment.rtsp_url}/door")
    driver.get_button("Connect", driver.dialog).click()
    expect(driver.dialog.get_by_role("alert")).to_contain_text("cannot hold a slash")


def test_viewer_key_is_read_only_until_revoked(driver, create_driver, client, video_directory):
    identity_id = upload_videos(client, video_directory, hall="hall")
    driver.open_route("#/admin", "Admin")
    driver.get_button("New key").click()
    driver.submit_dialog("Make key", Name="guard")
    viewer_driver = create_driver().sign_in(driver.dialog.get_by_label("Secret").input_value())
    driver.submit_dialog("Done")
    driver.get_button("New webhook").click()
    driver.submit_dialog("Add webhook", Address=f"http://127.0.0.1:{find_free_port()}/hook")
    driver.submit_dialog("Done")
    assert [webhook["events"] for webhook in list_items(client, "webhooks")] == [["alert"]]
    driver.get_button("Remove…").click()
    driver.submit_dialog("Remove")

    write_control_pattern = re.compile("Add|Upload|Register|Name this|Watch|Confirm|Reject|Hold|More|Export|Admin")
    titles = {
        "live": "Live",
        "cameras": "Cameras",
        "people": "People",
        f"people/{identity_id}": f"Person {identity_id}",
    }
    for route, title in titles.items():
        viewer_driver.open_route(f"#/{route}", title)
        assert viewer_driver.page.locator("a, button, summary").filter(has_text=write_control_pattern).count() == 0, (
            route
        )
    expect(viewer_driver.get_region("Path")).to_contain_text("hall")

    driver.page.get_by_label("Key", exact=True).fill("guard")
    driver.page.keyboard.press("Enter")
    expect(driver.page.get_by_role("row").filter(has_text=f"Person {identity_id}").first).to_contain_text("guardview")
    driver.get_button("Revoke…", driver.page.get_by_role("listitem").filter(has_text="guard")).click()
    driver.submit_dialog("Revoke")
    expect(viewer_driver.title).to_have_text("Sign in to crosscam")
    viewer_driver.page.get_by_label("Key").fill("wrong")
    viewer_driver.page.keyboard.press("Enter")
    expect(viewer_driver.page.get_by_role("alert")).to_contain_text("not known here")


def test_search_and_naming_are_keyboard_accessible(driver, client, video_directory):
    page = driver.page
    upload_videos(client, video_directory, hall="hall")
    for role, name in [("link", "Find Person"), ("link", "See path"), ("button", "hall, 17 May")]:
        driver.focus_with_tab_key(page.get_by_role(role, name=name).first)
        page.keyboard.press("Enter")
    expect(driver.dialog.get_by_alt_text("The whole view")).to_be_visible()
    page.keyboard.press("Escape")
    expect(driver.get_region("Path").get_by_role("button", name="hall")).to_be_focused()
    driver.focus_with_tab_key(driver.get_button("Name this person"))
    page.keyboard.press("Enter")
    expect(driver.dialog.get_by_label("Name")).to_be_focused()
    page.keyboard.type("Ann\n")
    expect(driver.title).to_have_text("Ann")
    driver.focus_with_tab_key(driver.get_button("Sign out", page))
    page.keyboard.press("Enter")
    expect(driver.title).to_have_text("Sign in to crosscam")


def test_page_works_behind_a_proxy_with_a_path_prefix(create_driver, deployment, client, jpeg_images):
    driver = create_driver()
    driver.base_url += "/cams"
    driver.page.route("**/cams/**", lambda route: route.continue_(url=route.request.url.replace("/cams/", "/")))
    identity_id = register_identity(client, "Ann", jpeg_images["light"])
    driver.sign_in(deployment.api_key).open_route(f"#/people/{identity_id}", "Ann")
    wait_until(lambda: driver.get_region("Registered photos").locator("img").evaluate("(image) => image.naturalWidth"))

    driver.page.route("**/v1/identities?*", lambda route: route.fulfill(body="a proxy error page"), times=1)
    driver.open_route("#/people", "People")
    expect(driver.main).to_contain_text("The service did not answer")
    driver.get_button("Try again").click()
    expect(driver.main).to_contain_text("Ann")


@contextmanager
def serve_other_origin():
    Path("index.html").write_text("<h1>Another site</h1>")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=Path.cwd())) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def test_other_origin_cannot_use_the_session_cookie(driver, client, jpeg_images):
    identity_id = register_identity(client, "Ann", jpeg_images["light"])
    identity_url = f"{driver.base_url}/v1/identities/{identity_id}"
    image_url = driver.base_url + client.get(identity_url).json()["picture_url"]
    load_image_script = "(src) => Object.assign(new Image(), { src }).decode().then(() => true, () => false)"
    fetch_status_script = """([url, options]) => fetch(url, { credentials: 'include', ...options })
        .then((response) => response.status, () => null)"""
    assert driver.page.evaluate(load_image_script, image_url)
    assert driver.page.evaluate(fetch_status_script, [identity_url, {}]) == 200

    other_page = driver.context.new_page()
    with serve_other_origin() as other_origin_url:
        other_page.goto(other_origin_url)
    assert not other_page.evaluate(load_image_script, image_url)
    assert other_page.evaluate(fetch_status_script, [identity_url, {}]) is None
    assert (
        other_page.evaluate(
            fetch_status_script, [identity_url, {"method": "DELETE", "headers": {"X-Requested-With": "x"}}]
        )
        is None
    )
    other_page.set_content(f'<form method="post" action="{identity_url}/unregister"><button>Go</button></form>')
    with other_page.expect_response("**/unregister") as form_response:
        other_page.get_by_role("button").click()
    assert form_response.value.status == 401
    assert client.get(identity_url).json()["name"] == "Ann"
