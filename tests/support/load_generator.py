"""Concurrent API clients that register, search, merge and erase, and the state that the service acknowledged."""

import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager

import httpx
import numpy as np

from runtime.common.images import encode_jpeg, resize_image


class ExpectedState:
    """The writes that the service acknowledged. The ids of a request without a response are in no collection."""

    def __init__(self):
        self.names_by_id = {}
        self.merge_targets = {}  # Maps the id of a merged identity to the id of its target.
        self.erased_identity_ids = set()
        self.sighting_ids = set()
        self.erased_sighting_ids = set()
        self.call_counts = Counter()
        self.errors = []

    def assert_matches_service(self, client):
        actual_names = {identity["id"]: identity["name"] for identity in iterate_all_items(client, "identities")}
        assert self.names_by_id.items() <= actual_names.items()
        assert not self.erased_identity_ids & actual_names.keys()
        for source_id, target_id in self.merge_targets.items():
            if target_id in self.names_by_id or target_id in self.erased_identity_ids:
                expected_id = target_id if target_id in self.names_by_id else None
                assert client.get(f"/v1/identities/{source_id}").json().get("id") == expected_id
        actual_sighting_ids = _list_sighting_ids(client)
        assert self.sighting_ids <= actual_sighting_ids
        assert not self.erased_sighting_ids & actual_sighting_ids
        assert self.errors == [], self.errors


def iterate_all_items(client, resource):
    """Yield the items of every page of GET /v1/<resource>."""
    cursor = 2**50
    while cursor:
        page = client.get(f"/v1/{resource}", params={"limit": 1000, "cursor": cursor}).json()
        yield from page["items"]
        cursor = page["next"]


def _list_sighting_ids(client):
    return {sighting["id"] for sighting in iterate_all_items(client, "sightings")}


def make_random_crop(rng):
    """Return a 64x128 JPEG of random colors, whose embedding differs from that of any other such crop."""
    return encode_jpeg(resize_image(rng.integers(0, 256, (8, 3, 3), np.uint8), 64, 128))


class ApiWorker:
    """Operates only on identities that it registered, so that every response is predictable."""

    def __init__(self, expected_state, client, seed):
        self.expected_state = expected_state
        self.client = client
        self.rng = np.random.default_rng(seed)
        self.images_by_id = {}

    def send_request(self, method, path, *allowed_statuses, **request_options):
        """Return the JSON body, or None if the body is empty or the status is in `allowed_statuses`."""
        response = self.client.request(method, f"/v1/{path}", **request_options)
        assert response.is_success or response.status_code in allowed_statuses, f"{method} {path}: {response.text}"
        return response.json() if response.is_success and response.content else None

    def run_step(self):
        actions = (self.register_identity, self.search_identity, self.merge_identities, self.erase_identity)
        if len(self.images_by_id) > 4:
            probabilities = [0.1, 0.4, 0.1, 0.4]
        elif len(self.images_by_id) > 1:
            probabilities = [0.4, 0.4, 0.05, 0.15]
        else:
            probabilities = [1, 0, 0, 0]
        action = actions[self.rng.choice(len(actions), p=probabilities)]
        action()
        self.expected_state.call_counts[action.__name__] += 1

    def _choose_identity_id(self):
        return int(self.rng.choice(list(self.images_by_id)))

    def _pop_identity_id(self):
        identity_id = self._choose_identity_id()
        del self.images_by_id[identity_id]
        del self.expected_state.names_by_id[identity_id]
        return identity_id

    def register_identity(self):
        name = f"person-{self.rng.bytes(8).hex()}"
        image = make_random_crop(self.rng)
        fields = {"name": name, "mode": "crop", "allow_duplicate": True}  # Random crops can match each other.
        identity = self.send_request("POST", "identities", data=fields, files={"images": image})
        self.images_by_id[identity["id"]] = image
        self.expected_state.names_by_id[identity["id"]] = name

    def search_identity(self):
        identity_id = self._choose_identity_id()
        erased_ids = set(self.expected_state.erased_identity_ids)
        files = {"image": self.images_by_id[identity_id]}
        result = self.send_request("POST", "search", data={"mode": "crop", "k": 10}, files=files)
        identities = [match["identity"] for match in result["people"][0]["matches"]]
        assert identities[0] == {"id": identity_id, "name": self.expected_state.names_by_id[identity_id]}
        assert not erased_ids & {identity["id"] for identity in identities}

    def merge_identities(self):
        source_id = self._pop_identity_id()
        target_id = self._choose_identity_id()
        self.send_request("POST", f"identities/{target_id}/merge", json={"identity_id": source_id})
        self.expected_state.merge_targets[source_id] = target_id

    def erase_identity(self):
        identity_id = self._pop_identity_id()
        self.send_request("DELETE", f"identities/{identity_id}")
        self.expected_state.erased_identity_ids.add(identity_id)


class SightingWorker(ApiWorker):
    """Records the ids of stored sightings, and in 2% of its steps erases the identity of the latest sighting."""

    def run_step(self):
        sightings = self.send_request("GET", "sightings", params={"limit": 20})["items"]
        self.expected_state.sighting_ids |= {sighting["id"] for sighting in sightings}
        if sightings and self.rng.random() < 0.02:
            self.erase_sighted_identity(sightings[0]["identity"]["id"])
        time.sleep(0.05)

    def erase_sighted_identity(self, identity_id):
        state = self.expected_state
        identity = self.send_request("PATCH", f"identities/{identity_id}", 409, json={"name": "passer-by"})
        if not identity:
            return
        path = f"identities/{identity['id']}"
        sightings = self.send_request("GET", f"{path}/sightings")["items"]
        # More sightings may be assigned to the identity before it is erased, so no id is certain until afterwards.
        previous_sighting_ids = state.sighting_ids
        state.sighting_ids = set()
        self.send_request("DELETE", path)
        state.erased_sighting_ids |= {sighting["id"] for sighting in sightings if sighting["origin"] == "user"}
        state.erased_identity_ids.add(identity["id"])
        state.sighting_ids = previous_sighting_ids & _list_sighting_ids(self.client)
        state.call_counts["erase_sighted_identity"] += 1


@contextmanager
def run_workers(expected_state, clients, worker_count, seed, allow_transport_errors=False):
    """Run `worker_count` ApiWorkers and a SightingWorker in threads, distributed over the services of `clients`.

    Exceptions are appended to `expected_state.errors`. Set `allow_transport_errors` if the test kills a service.
    """
    stop_event = threading.Event()

    def run_worker(worker_index):
        template = clients[worker_index % len(clients)]
        worker_class = ApiWorker if worker_index else SightingWorker
        with httpx.Client(
            base_url=template.base_url, headers=template.headers, timeout=60, trust_env=False, verify=False
        ) as client:
            worker = worker_class(expected_state, client, [seed, worker_index])
            try:
                while not stop_event.is_set():
                    worker.run_step()
            except Exception as error:
                if not (allow_transport_errors and isinstance(error, httpx.TransportError)):
                    expected_state.errors.append(traceback.format_exc())

    threads = [threading.Thread(target=run_worker, args=(index,)) for index in range(worker_count + 1)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()
