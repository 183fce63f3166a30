"""The notice of an expired watch."""

from playwright.sync_api import expect


def test_expiry_notice_shows_the_name_until_the_person_is_erased(driver, client, jpeg_images):
    fields = {"name": "Ann", "watched": True, "taken": "2026-05-17T06:00Z"}
    identity = client.post("/v1/identities", data=fields, files={"images": jpeg_images["light"]}).json()
    notice = driver.page.get_by_text("The watch on Ann has expired")
    expect(notice).to_be_visible()
    client.delete(f"/v1/identities/{identity['id']}")
    expect(notice).to_have_count(0)
