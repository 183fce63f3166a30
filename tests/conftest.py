# ruff: noqa: E402
import os

from runtime.process_setup import configure_environment

configure_environment()  # Ray and other libraries read these variables when they are imported.
# By default, idle OpenMP and OpenBLAS threads busy-wait on cores that parallel tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # 2**4 cycles, the minimum.

import pickle
import shutil
import subprocess
import uuid
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest
from fastapi.testclient import TestClient
from filelock import FileLock

from app.api.factory import open_app
from app.bootstrap import load_models
from app.demo_data import Trajectory, load_person_crop, load_sample_image, write_synthetic_video
from app.settings import Settings
from gallery.db.database import Database
from gallery.maintenance.copying import copy_gallery
from runtime.backends.compilation_cache import get_compilation_directory
from runtime.common.images import encode_jpeg
from tests.support.factories import open_gallery
from tests.support.processes import API_KEY, run_crosscam, run_postgres_server

pytest_plugins = ["tests.support.clusters", "tests.support.gpu", "tests.support.scheduling"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


class TrackingRun(NamedTuple):
    directory: Path  # Contains the directories `out` and `data`.
    process: subprocess.CompletedProcess


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the endurance tests at full length")


@pytest.fixture
def is_long_run(request):
    return request.config.getoption("--long")


@pytest.fixture(scope="session", autouse=True)
def compilation_directory(build_once):
    """The directory of compiled models that all tests share. Fixtures with a wider scope than a test use it too."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(build_once("shared-cache", Path)))
        directory = get_compilation_directory()
        directory.mkdir(parents=True, exist_ok=True)
        yield directory


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, tmp_path_factory, compilation_directory, monkeypatch):
    """Give each test an empty working directory, the default settings, and a cache with only compiled models."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    link_path = get_compilation_directory()
    if not link_path.exists():  # It exists on a platform that ignores XDG_CACHE_HOME.
        link_path.parent.mkdir()
        link_path.symlink_to(compilation_directory)
    for name in Settings.model_fields:
        monkeypatch.delenv(f"CROSSCAM_{name.upper()}", raising=False)


@pytest.fixture(scope="session")
def models():
    return load_models(Settings(device="cpu"))


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """A function that returns `build(directory)` for a new directory. xdist workers share the result by `name`."""
    base_directory = tmp_path_factory.getbasetemp()
    run_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory

    def load_or_build(name, build):
        result_path = run_directory / f"{name}.pickle"
        with FileLock(run_directory / f"{name}.lock"):
            if not result_path.exists():
                result = build(tmp_path_factory.mktemp(name))
                result_path.write_bytes(pickle.dumps(result))
        return pickle.loads(result_path.read_bytes())

    return load_or_build


@pytest.fixture(scope="session")
def video_directory(build_once):
    """A directory with door.mp4, which shows both sample people, and hall.mp4, which shows only "light-coat"."""

    def write_videos(directory):
        door_trajectories = [Trajectory("light-coat", 0, 4), Trajectory("dark-coat", 2, 4, 200)]
        hall_trajectories = [Trajectory("light-coat", 2, 4, 190, leftward=True)]
        write_synthetic_video(directory / "door.mp4", door_trajectories, 7, seed=0)
        write_synthetic_video(directory / "hall.mp4", hall_trajectories, 7, seed=1)
        return directory

    return build_once("videos", write_videos)


@pytest.fixture(scope="session")
def jpeg_images():
    """JPEG bytes of each sample person ("light", "dark") and of an image with several people ("street")."""
    return {
        "light": encode_jpeg(load_person_crop("light-coat")),
        "dark": encode_jpeg(load_person_crop("dark-coat")),
        "street": encode_jpeg(load_sample_image()),
    }


@pytest.fixture(scope="session")
def tracking_run(video_directory, build_once):
    """The result of `crosscam track` on `video_directory`."""

    def track_videos(directory):
        options = ("--out", directory / "out", "--data", directory / "data", "--json")
        process = run_crosscam("track", video_directory, *options)
        assert process.returncode == 0, process.stderr
        return TrackingRun(directory, process)

    return build_once("tracked", track_videos)


@pytest.fixture(scope="session")
def postgres_server_url():
    with run_postgres_server() as url:
        yield url


@pytest.fixture
def database_url(postgres_server_url):
    """The URL of an empty PostgreSQL database."""
    import psycopg  # Imported lazily, so that the GPU tests run without the postgres extra.

    database_name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{postgres_server_url}postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {database_name}")
    yield f"{postgres_server_url}{database_name}"
    # Its files are much faster to delete before the kernel has written them to disk.
    with psycopg.connect(f"{postgres_server_url}postgres", autocommit=True) as connection:
        connection.execute(f"DROP DATABASE {database_name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request):
    """The value of the `store` setting: None for SQLite, or the URL of an empty PostgreSQL database."""
    return request.getfixturevalue("database_url") if request.param == "postgresql" else None


@pytest.fixture
def start_app(tracking_run, models, monkeypatch, tmp_path):
    """A context manager that runs the app in process, on a copy of the gallery of `tracking_run`.

    It takes settings as keywords, and yields an authenticated TestClient.
    """
    monkeypatch.setattr("app.api.factory.load_models", lambda _: models)
    shutil.copytree(tracking_run.directory / "data", tmp_path / "data")

    @contextmanager
    def open_client(**setting_overrides):
        settings = Settings(**{"data": tmp_path / "data", "api_key": API_KEY} | setting_overrides)
        with open_app(settings) as app:
            yield TestClient(app, headers={"Authorization": f"Bearer {API_KEY}"})

    return open_client


@pytest.fixture
def api(start_app, store_url, tmp_path):
    """An authenticated TestClient on a copy of the gallery of `tracking_run`, for each database back end."""
    if store_url:
        with closing(Database(tmp_path / "data/gallery.db")) as source, closing(Database(store_url)) as target:
            copy_gallery(source, target)
    with start_app(store=store_url) as client:
        yield client


@pytest.fixture
def gallery(tmp_path, store_url):
    """An empty gallery, for each database back end."""
    with closing(open_gallery(tmp_path / "gallery", url=store_url)) as empty_gallery:
        yield empty_gallery
