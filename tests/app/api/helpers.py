"""REST calls that several test modules share."""


def search_by_image(api, image, **fields):
    """Return the `people` of a search, which must succeed."""
    response = api.post("/v1/search", files={"image": image}, data=fields)
    assert response.status_code == 200, response.text
    return response.json()["people"]


def find_matches(api, image, **fields):
    """Return the matches of the first person in `image`."""
    return search_by_image(api, image, **fields)[0]["matches"]


def register_image(api, image, name="Ann", **fields):
    """Return the response to a registration."""
    return api.post("/v1/identities", files={"images": image}, data={"name": name, **fields})


def list_all_resources(api):
    return [api.get(f"/v1/{resource}").json() for resource in ("identities", "sightings", "cameras")]


def build_auth_header(secret):
    return {"Authorization": f"Bearer {secret}"}


def create_key(api, role):
    """Return a new key, which is named after its role."""
    return api.post("/v1/keys", json={"name": role, "role": role}).json()
