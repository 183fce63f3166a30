"""The docs' examples run, their links resolve, and the reference lists every setting."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from app.settings import Settings
from tests.support.processes import (
    API_KEY,
    CROSSCAM_EXECUTABLE,
    REPOSITORY_ROOT,
    find_free_port,
    require_executable,
    run_rtsp_server,
    run_service,
    wait_until,
)

PAGES = [REPOSITORY_ROOT / "README.md", REPOSITORY_ROOT / "CHANGELOG.md", *(REPOSITORY_ROOT / "docs").rglob("*.md")]


def read_examples(language, *pages):
    """Concatenate the code blocks in `language` of the how-to `pages`, each of which must have at least one."""
    examples = []
    for page in pages:
        text = (REPOSITORY_ROOT / "docs" / "how-to" / page).read_text()
        blocks = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
        assert blocks, f"{page} has no {language} example"
        examples.extend(blocks)
    return "".join(examples)


def test_how_to_examples_run(video_directory, jpeg_images):
    port = find_free_port()
    shutil.copy(video_directory / "hall.mp4", ".")
    Path("photo.jpg").write_bytes(jpeg_images["light"])
    with run_rtsp_server(port, [video_directory / "door.mp4"]), run_service("serve") as (_, client):
        environment = os.environ | {
            "PATH": f"{CROSSCAM_EXECUTABLE.parent}:{Path(require_executable('curl')).parent}:{os.environ['PATH']}",
            "CROSSCAM_API_KEY": API_KEY,
            "CROSSCAM_URL": str(client.base_url),
            "CAMERA_URL": f"rtsp://127.0.0.1:{port}/door",
            "HOOK_URL": f"http://127.0.0.1:{find_free_port()}/",
            "no_proxy": "127.0.0.1",
        }
        script = read_examples("sh", "call-the-api.md", "set-up-alerts.md", "manage-access.md")
        subprocess.run(["bash", "-ec", script], env=environment, check=True)
        wait_until(
            lambda: client.get("/v1/identities", params={"name": "Ann Lee"}).json()["items"][0]["sighting_count"]
        )
        output = subprocess.check_output(
            [sys.executable, "-c", read_examples("python", "call-the-api.md")], env=environment, text=True
        )
    assert re.search(r"Ann Lee (door|hall) 20", output)


def test_links_resolve():
    for page in PAGES:
        for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page, anchor)


def test_reference_lists_every_setting():
    reference = (REPOSITORY_ROOT / "docs" / "reference" / "settings.md").read_text()
    first_cells = "".join(re.findall(r"(?m)^\| ([^|]*)", reference))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(Settings.model_fields)
