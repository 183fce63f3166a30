"""A service process, an RTSP server and a browser, shared by all tests of the web page."""

import re
from contextlib import ExitStack, chdir
from urllib.parse import quote

import pytest

from tests.app.web.helpers import Deployment, list_items, wait_for_sightings_to_close
from tests.support.page_driver import PageDriver, launch_chromium
from tests.support.processes import find_free_port, run_rtsp_server, run_service


@pytest.fixture(scope="package")
def deployment(video_directory, tmp_path_factory):
    """A service that starts without a key, so that it prints its first key and a sign-in link."""
    directory = tmp_path_factory.mktemp("page")
    log_path = directory / "service.log"
    rtsp_port = find_free_port()
    with ExitStack() as stack:
        with chdir(directory):
            stack.enter_context(run_rtsp_server(rtsp_port, sorted(video_directory.iterdir())))
            service = run_service("serve", api_key="", CROSSCAM_MAX_FPS="5", CROSSCAM_ALERT_SECONDS="0")
            _, client = stack.enter_context(service)
        output = log_path.read_text()
        api_key = re.search(r"KEY=(\S+)", output)[1]
        sign_in_url = re.search(r"\S+#sign-in=\S+", output)[0]
        client.headers["Authorization"] = f"Bearer {api_key}"
        yield Deployment(client, api_key, sign_in_url, f"rtsp://127.0.0.1:{rtsp_port}")
    assert "Traceback" not in log_path.read_text()


@pytest.fixture
def client(deployment):
    return deployment.client


@pytest.fixture(scope="package")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def create_driver(browser, client):
    """A factory of PageDrivers. Teardown empties the gallery, and fails if any driver collected an error."""
    drivers = []

    def create_page_driver(**context_options):
        drivers.append(PageDriver(browser, str(client.base_url).rstrip("/"), **context_options))
        return drivers[-1]

    yield create_page_driver
    for driver in drivers:
        driver.context.close()
    for camera in list_items(client, "cameras"):
        client.delete(f"/v1/cameras/{quote(camera['name'], safe='')}")
    wait_for_sightings_to_close(client)
    for identity in list_items(client, "identities"):
        client.delete(f"/v1/identities/{identity['id']}")
    for job in list_items(client, "jobs"):  # After the identities, since a held sighting prevents this.
        assert client.delete(f"/v1/jobs/{job['id']}").is_success
    assert [error for driver in drivers for error in driver.errors] == []


@pytest.fixture
def driver(create_driver, deployment):
    """A PageDriver that is signed in as an admin, in the time zone UTC+9."""
    return create_driver().sign_in(deployment.api_key)
