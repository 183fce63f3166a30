"""A gallery on a full disk: a small tmpfs in a private mount namespace."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.app.api.helpers import register_image
from tests.support.disk_scenarios import fill_disk
from tests.support.processes import CROSSCAM_EXECUTABLE, REPOSITORY_ROOT, run_service, wait_until


@pytest.fixture
def small_disk_launcher():
    """The path of a script that runs its arguments with an empty 24 MB file system as the working directory."""
    Path("disk").mkdir()
    launcher = Path("on-small-disk").absolute()
    launcher.write_text(
        "#!/bin/sh\nexec unshare --map-root-user --mount "
        """sh -c 'mount -t tmpfs -o size=24m tmpfs disk && cd disk && exec "$@"' sh "$@"\n"""
    )
    launcher.chmod(0o700)
    if not shutil.which("unshare") or subprocess.run([launcher, "true"]).returncode:
        pytest.skip("needs Linux user namespaces")
    return launcher


@pytest.mark.parametrize("scenario", ["eviction", "erasure"])
def test_scenario_succeeds_on_small_disk(small_disk_launcher, scenario):
    command = [small_disk_launcher, sys.executable, "-m", "tests.support.disk_scenarios", scenario]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    )
    assert result.returncode == 0, result.stderr


def test_admin_signs_in_and_erases_on_full_disk(small_disk_launcher, jpeg_images):
    executable = Path("crosscam-on-small-disk").absolute()
    executable.write_text(f'#!/bin/sh\nexec "{small_disk_launcher}" "{CROSSCAM_EXECUTABLE}" "$@"\n')
    executable.chmod(0o700)
    with run_service("serve", executable=executable) as (process, client):
        disk_directory = Path(f"/proc/{process.pid}/cwd")
        identity_id = register_image(client, jpeg_images["light"], "Annabel").json()["id"]
        fill_disk(disk_directory)
        assert client.get("/health").status_code == 503
        assert client.post("/v1/session").status_code == 201
        large_image = jpeg_images["light"] + bytes(2 * 2**20)
        assert client.post("/v1/search", files={"image": large_image}).status_code == 200
        assert client.delete(f"/v1/identities/{identity_id}").status_code == 204
        assert not any(b"Annabel" in path.read_bytes() for path in disk_directory.glob("crosscam-data/gallery.db*"))
        (disk_directory / "filler").unlink()
        wait_until(lambda: client.get("/health").status_code == 200)
        assert register_image(client, jpeg_images["light"]).status_code == 201
