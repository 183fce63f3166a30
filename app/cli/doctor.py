"""`crosscam doctor`: check each component, and report the cause of each failure."""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import sqlalchemy as sa

from app.bootstrap import bundle_models, configure_process, load_detector, load_embedder
from app.settings import Settings
from gallery.db import schema
from gallery.db.database import DATABASE_FILE, Database, get_existing_location
from gallery.encryption import credentials
from gallery.encryption.keyring import get_key_file_name
from gallery.gallery import check_embedder
from gallery.repositories import cameras
from runtime.backends.acceleration import list_stage_statuses
from runtime.common.errors import UserError
from runtime.common.records import Camera
from runtime.common.redaction import redact_url
from runtime.device import choose_device
from runtime.process_setup import count_usable_cores
from tracking.pipeline.processor_factory import create_frame_processor
from tracking.video.rtsp_source import check_stream

MIN_FREE_GB = 1
MAX_CONCURRENT_CAMERA_CHECKS = 16


@dataclass(frozen=True)
class CheckResult:
    component: str
    passed: bool
    message: str
    is_degraded: bool = False  # The component works, but only after a fallback.

    def format_line(self) -> str:
        label = "WARN" if self.is_degraded else "ok"
        if not self.passed:
            label = "FAIL"
        return f"{label:4}  {self.component}: {self.message}"


def run_diagnostics(settings: Settings) -> Iterator[CheckResult]:
    """Load the models and open the cameras as `serve` does, including the self-tests of the GPU stages."""
    configure_process(settings)
    get_detector = cache(partial(load_detector, settings))
    get_embedder = cache(partial(load_embedder, settings))
    stored_cameras: list[Camera] = []

    def check_database() -> str:
        """Also fills `stored_cameras`, even if a later step fails."""
        if not settings.store_url and not (settings.data / DATABASE_FILE).exists():
            return f"{settings.data} holds no gallery yet; `crosscam serve` creates it"
        location = get_existing_location(settings.data, settings.store_url)
        with (
            closing(Database(location, upgrade=False, data_directory=settings.data)) as database,
            database.read_transaction() as connection,
        ):
            locked_names = cameras.list_locked_names(connection)
            stored_cameras.extend(
                camera for camera in cameras.list_cameras(connection) if camera.name not in locked_names
            )
            if not database.is_postgresql:
                _check_sqlite_integrity(connection, database.name)
            _check_encryption_keys(connection, settings.data)
            check_embedder(connection, get_embedder().weights, database.name)
            sighting_count = connection.scalar(sa.select(sa.func.count()).select_from(schema.sightings))
            return f"{database.name}, with {sighting_count} sightings"

    yield _run_check("device", lambda: f"{choose_device(settings.device)}, with {count_usable_cores()} CPU cores")
    model_results = [
        _run_check("detector", lambda: f"{settings.detector} on {get_detector().backend.label}"),
        _run_check("embedder", lambda: f"{settings.reid} on {get_embedder().backend.label}"),
    ]
    yield from model_results
    if all(result.passed for result in model_results):
        create_frame_processor(bundle_models(settings, get_detector(), get_embedder()))  # Runs the self-tests.
    yield _run_check("store", check_database)
    yield _run_check("disk", partial(_check_disk_space, settings.data))
    with ThreadPoolExecutor(MAX_CONCURRENT_CAMERA_CHECKS) as pool:
        yield from pool.map(
            lambda camera: _run_check(f"camera {camera.name}", partial(_check_camera, camera)), stored_cameras
        )
    yield from _iterate_stage_results()  # Last, since a camera can cause a fallback.


def _run_check(component: str, check: Callable[[], str]) -> CheckResult:
    """`check` returns a description of the working component, or raises."""
    try:
        return CheckResult(component, True, check())
    except (UserError, OSError) as error:
        return CheckResult(component, False, str(error))
    except sa.exc.DatabaseError as error:
        return CheckResult(component, False, str(error.orig))


def _check_sqlite_integrity(connection: sa.Connection, database_name: str) -> None:
    result = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()
    if result != "ok":
        raise UserError(f"{database_name} is damaged ({result}); restore a backup")


def _check_encryption_keys(connection: sa.Connection, data_directory: Path) -> None:
    if missing_key_ids := credentials.list_missing_key_ids(connection):
        file_names = ", ".join(map(get_key_file_name, missing_key_ids))
        raise UserError(
            "camera passwords and webhook secrets cannot be decrypted; "
            f"copy {file_names} from the original data directory to {data_directory}"
        )


def _check_disk_space(data_directory: Path) -> str:
    existing_directory = next(path for path in (data_directory, *data_directory.absolute().parents) if path.exists())
    free_gb = shutil.disk_usage(existing_directory).free / 1e9
    if free_gb < MIN_FREE_GB:
        raise UserError(f"only {free_gb:.2f} GB are free; free disk space, or set max_disk_gb")
    return f"{free_gb:.0f} GB free"


def _check_camera(camera: Camera) -> str:
    if camera.paused:
        return "paused, so not checked"
    check_stream(camera.url)
    return f"{redact_url(camera.url)} gives frames"


def _iterate_stage_results() -> Iterator[CheckResult]:
    for status in list_stage_statuses():
        component = f"stage {status.stage}"
        if status.fallback_reason:
            message = f"{status.method}, as a fallback: {status.fallback_reason}"
            yield CheckResult(component, True, message, is_degraded=True)
        else:
            yield CheckResult(component, True, status.method)
