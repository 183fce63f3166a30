"""`crosscam demo`: the service on sample cameras, in a temporary directory."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from app.api.server import run_server
from app.demo_data import DEMO_CAMERAS, DEMO_DURATION_SECONDS, load_person_crop, write_demo_videos
from app.settings import Settings
from runtime.common.images import encode_jpeg
from runtime.common.records import Camera

# An allow-list: a setting that is added later cannot connect the demo to a real database, broker or cluster.
INHERITED_SETTINGS = {
    *("host", "port", "url", "api_key", "tls_cert", "tls_key", "allow_plain_http", "show_first_key", "log_format"),
    *("device", "detector", "reid", "threads", "max_fps", "min_score", "min_height", "link_score", "name_score"),
}


def build_demo_settings(settings: Settings, data_directory: Path) -> Settings:
    """Return the defaults, with INHERITED_SETTINGS from `settings`. No environment variable is read."""
    inherited_values = {name: getattr(settings, name) for name in INHERITED_SETTINGS}
    return Settings.model_construct(data=data_directory, **inherited_values)


def run_demo(settings: Settings) -> None:
    with TemporaryDirectory(prefix="crosscam-demo-") as directory_name:
        directory = Path(directory_name)
        image_path = directory / "visitor.jpg"
        image_path.write_bytes(encode_jpeg(load_person_crop("light-coat")))
        cameras = [Camera(video_path.stem, str(video_path)) for video_path in write_demo_videos(directory)]
        uses_default_port = settings.port == Settings.model_fields["port"].default
        url_option = "" if uses_default_port else f" --url http://127.0.0.1:{settings.port}"
        print(
            f"Two people walk past the cameras {' and '.join(DEMO_CAMERAS)} every {DEMO_DURATION_SECONDS} seconds.\n"
            f"Open the page by the link below and click one of them, or drop {image_path} on it.\n"
            "Or, in another shell, with CROSSCAM_API_KEY set, try:\n\n"
            f"  {sys.argv[0]} search {image_path}{url_option}\n"
            f"  {sys.argv[0]} register Visitor {image_path}{url_option}\n",
            flush=True,
        )
        run_server(build_demo_settings(settings, directory / "data"), cameras)
