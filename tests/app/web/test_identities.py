"""The registration, rename and erasure dialogs."""

from playwright.sync_api import expect

from tests.app.web.helpers import list_items, upload_videos


def test_registration_workflow_with_a_multi_person_image(driver, client, jpeg_images):
    page = driver.page
    driver.open_route("#/people", "People")
    driver.get_button("Register a person").click()
    driver.fill_dialog(Name="Ann Lee")
    driver.upload_images(driver.get_button("Choose photos", driver.dialog), jpeg_images["street"], jpeg_images["light"])
    driver.get_button("Register", driver.dialog).click()
    expect(driver.dialog.get_by_role("alert")).to_contain_text("Pick a person")
    street_people = client.post("/v1/search", files={"image": jpeg_images["street"]}).json()["people"]
    person_number = 1 + next(
        index for index, result in enumerate(street_people) if result["box"][0] < 150 < result["box"][2]
    )
    driver.get_button(f"Person {person_number} from the left", driver.dialog).click()
    driver.submit_dialog("Register")
    expect(driver.title).to_have_text("Ann Lee")
    expect(driver.get_region("Registered photos").get_by_role("img")).to_have_count(2)

    driver.dispatch_image_event("paste", jpeg_images["street"])
    driver.get_button(f"Person {person_number + 1} from the left").click()
    expect(driver.main).to_contain_text("No likely match")
    expect(page.get_by_role("article").get_by_role("heading")).to_have_text("Some likeness to Ann Lee")
    driver.get_button(f"Person {person_number} from the left").click()
    expect(page.get_by_role("article")).to_contain_text("Likely match")
    page.get_by_label("Camera").fill("nowhere")
    page.keyboard.press("Enter")
    expect(driver.main).to_contain_text("Nobody was seen there")
    driver.dispatch_image_event("drop", b"not an image")
    expect(driver.get_button("Try again")).to_be_visible()

    driver.open_route("#/people", "People")
    page.get_by_role("link", name="Ann Lee").click()
    driver.select_menu_item("More", "Unregister…")
    driver.submit_dialog("Cancel")
    assert len(list_items(client, "identities")) == 1
    driver.select_menu_item("More", "Unregister…")
    driver.submit_dialog("Unregister")
    expect(driver.main).to_contain_text("Nobody yet")


def test_identity_conflicts_are_reported_in_dialogs(driver, client, jpeg_images):
    fields = {"name": "Ann", "watched": True, "taken": "2026-05-17T06:00Z"}
    identity = client.post("/v1/identities", data=fields, files={"images": jpeg_images["light"]}).json()
    path = f"/v1/identities/{identity['id']}"
    driver.open_route("#/people", "People")
    expect(driver.main).to_contain_text("Watch expired")
    driver.get_button("Register a person").click()
    driver.fill_dialog(Name="ann")
    driver.upload_images(driver.get_button("Choose photos", driver.dialog), jpeg_images["dark"])
    driver.get_button("Register", driver.dialog).click()
    expect(driver.dialog.get_by_role("alert")).to_contain_text("already named Ann")
    driver.submit_dialog("Add the photos to Ann")
    expect(driver.get_region("Registered photos").get_by_role("img")).to_have_count(2)
    expect(driver.main).to_contain_text("Watched until")
    assert len(list_items(client, "identities")) == 1

    driver.select_menu_item("More", "Rename…")
    client.patch(path, json={"name": "Ann Lee"})
    driver.fill_dialog(Name="Anne")
    driver.get_button("Save name", driver.dialog).click()
    expect(driver.dialog.get_by_role("alert")).to_contain_text("now named Ann Lee")
    assert client.get(path).json()["name"] == "Ann Lee"
    driver.submit_dialog("Save name")
    expect(driver.title).to_have_text("Anne")


def test_registration_retry_after_lost_response_is_idempotent(driver, client, jpeg_images):
    def drop_response(route):
        route.fetch()
        route.fulfill(body="the response was lost")

    driver.open_route("#/people", "People")
    driver.get_button("Register a person").click()
    driver.fill_dialog(Name="Ann", Taken="2026-05-17T15:00")
    driver.upload_images(driver.get_button("Choose photos", driver.dialog), jpeg_images["light"])
    driver.page.route("**/v1/identities", drop_response, times=1)
    driver.get_button("Register", driver.dialog).click()
    expect(driver.dialog.get_by_role("alert")).to_contain_text("did not answer")
    driver.submit_dialog("Register", Name="Ann Lee")
    expect(driver.title).to_have_text("Ann Lee")
    (identity,) = list_items(client, "identities")
    (image,) = list_items(client, f"identities/{identity['id']}/images")
    assert image["taken"] == "2026-05-17T06:00:00.000Z"


def test_erasure_includes_selected_candidates_at_their_displayed_version(
    driver, create_driver, deployment, client, video_directory
):
    identity_id = upload_videos(client, video_directory, door="door", hall="hall")
    (hall_sighting,) = list_items(client, "sightings", camera="hall")
    split_identity_id = client.post(
        f"/v1/identities/{identity_id}/split", json={"sighting_ids": [hall_sighting["id"]]}
    ).json()["id"]
    other_driver = create_driver().sign_in(deployment.api_key)
    other_driver.open_route(f"#/search?sighting={hall_sighting['id']}", "Search")
    expect(other_driver.page.get_by_role("article")).to_have_count(3)
    requested_urls = []
    other_driver.page.on("request", lambda request: requested_urls.append(request.url))

    driver.open_route(f"#/people/{identity_id}", f"Person {identity_id}")
    driver.select_menu_item("More", "Erase…")
    expect(driver.dialog).to_contain_text("photos and 1 sighting with")
    driver.dialog.get_by_label(f"Person {split_identity_id} ·").check()
    expect(driver.dialog).to_contain_text("photos and 2 sightings with")
    client.patch(f"/v1/identities/{split_identity_id}", json={"name": "Ann"})
    driver.get_button("Erase for good", driver.dialog).click()
    expect(driver.dialog.get_by_role("alert")).to_contain_text("Nothing was erased")
    expect(driver.dialog.get_by_label("Ann ·")).to_be_checked()
    assert len(list_items(client, "sightings")) == 3
    driver.submit_dialog("Erase for good")
    assert len(list_items(client, "sightings")) == 1
    expect(other_driver.main).to_contain_text("These results were cleared")
    assert not any(url.endswith("/v1/search") for url in requested_urls)
