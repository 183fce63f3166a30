"""`crosscam track`: run the pipeline over sources and write the results."""

import json
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain, islice, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

from app.bootstrap import WORKER_SETTINGS, build_worker_config, load_models, open_gallery
from app.reports.rendering import render_tracking_report
from app.services import ingest_loop
from app.settings import Settings
from app.timestamps import parse_time
from gallery.gallery import Gallery
from gallery.records import Sighting, SightingFilter
from gallery.repositories.people import sightings
from runtime.common.errors import UserError
from runtime.common.progress import show_progress
from tracking.association.associator import IdentityAssociator
from tracking.engines import offline
from tracking.engines.offline import ResultChunk, prefetch_items, process_sources, validate_start_time
from tracking.engines.result_spool import ResultSpool
from tracking.evaluation.mot_format import IdMode
from tracking.pipeline.model_bundle import ModelBundle
from tracking.pipeline.pipeline import Pipeline
from tracking.video.annotation import write_annotated_video
from tracking.video.file_source import read_video_frames
from tracking.video.rtsp_url import is_url
from tracking.video.source_discovery import MANIFEST_FILE_NAME, Source, find_sources

log = logging.getLogger(__name__)

REPORT_FILE_NAME = "report.html"
RESUME_DIRECTORY_NAME = ".crosscam-resume"  # A run on a cluster caches its partial results here.
PREFETCHED_CHUNK_COUNT = 2


def run_tracking(
    settings: Settings,
    source_arguments: Sequence[str],
    output_directory: Path,
    data_directory: Path | None,
    id_mode: IdMode,
    start_arguments: Sequence[str],
    write_videos: bool,
) -> dict[str, float]:
    """Track the sources, write the results, and return the summary that `--json` prints.

    Args:
        source_arguments: Video files, directories of video files, and RTSP URLs.
        output_directory: Receives <camera>.txt and the report, in exchange for the files of the previous run.
        data_directory: The gallery that stores the sightings, or None for a temporary gallery.
        start_arguments: The values of `--start`, each TIME or CAMERA=TIME.
        write_videos: Whether to also write an annotated <camera>.mp4.
    """
    if settings.ray and any(map(is_url, source_arguments)):
        raise UserError("on a cluster, track takes only recordings; `crosscam serve --ray` runs live cameras")
    sources = find_sources(source_arguments)
    cameras = [source.camera for source in sources]
    start_times = _parse_start_times(start_arguments, cameras)
    result_files = [REPORT_FILE_NAME, *(f"{camera}.txt" for camera in cameras)]
    video_files = [f"{camera}.mp4" for camera in cameras] if write_videos else []
    output_files = result_files + video_files
    previous_files = _list_previous_files(output_directory, output_files)
    models = load_models(settings)
    output_directory.mkdir(parents=True, exist_ok=True)

    with ExitStack() as stack:
        work_directory = output_directory
        if settings.ray:
            from tracking.engines.ray_cluster.offline_job import open_resume_directory

            work_directory = output_directory / RESUME_DIRECTORY_NAME
            stack.enter_context(open_resume_directory(work_directory))
        staging_directory = Path(stack.enter_context(TemporaryDirectory(prefix=".crosscam-", dir=work_directory)))
        store_url = settings.store_url if data_directory else None
        gallery = stack.enter_context(open_gallery(data_directory or staging_directory, models.embedder, url=store_url))
        timer_start = time.perf_counter()
        if write_videos:  # A stream cannot be read twice, so it is recorded.
            sources = [
                replace(source, recording_path=staging_directory / f"{source.camera}.copy" if source.url else None)
                for source in sources
            ]
        # Announced ids depend on the flush interval, so that mode uses the service's.
        flush_interval_seconds = (
            ingest_loop.FLUSH_INTERVAL_SECONDS if id_mode == "announced" else offline.FLUSH_INTERVAL_SECONDS
        )
        spool = stack.enter_context(closing(ResultSpool(staging_directory / "results.spool", cameras)))
        associator = IdentityAssociator(gallery, models.thresholds, settings.alert_seconds)
        if settings.ray:
            processing = _process_on_cluster(
                settings.ray, work_directory, settings, models, sources, start_times, flush_interval_seconds
            )
        else:
            processing = _process_locally(settings, models, sources, start_times, flush_interval_seconds)
        with processing as chunks:
            for chunk in chunks:
                spool.add_chunk(chunk, associator.store_updates(chunk.updates))
                for warning in chunk.warnings:
                    log.warning("%s", warning)

        # From here on a signal only cancels the drawing, which starts after the results have been published.
        stop_drawing_event = threading.Event()
        stack.enter_context(_handle_stop_signals(lambda *_: stop_drawing_event.set()))
        sightings_by_camera = _write_results(staging_directory, gallery, spool, id_mode)
        (staging_directory / MANIFEST_FILE_NAME).write_text(json.dumps(output_files))
        for file_name in previous_files - set(result_files):
            (output_directory / file_name).unlink()
        for file_name in (MANIFEST_FILE_NAME, *result_files):
            (staging_directory / file_name).replace(output_directory / file_name)
        for source in sources if write_videos else ():
            video_path = staging_directory / f"{source.camera}.mp4"
            _draw_video(source, spool, sightings_by_camera[source.camera], id_mode, video_path, stop_drawing_event)
            if stop_drawing_event.is_set():
                log.warning("Stopped before %s was drawn; the rows and the report are complete", video_path.name)
                break
            video_path.replace(output_directory / video_path.name)
        return {
            "cameras": len(cameras),
            "frames": sum(spool.frame_counts.values()),
            "identities": len({sighting.identity_id for sighting in chain(*sightings_by_camera.values())}),
            "seconds": round(time.perf_counter() - timer_start, 3),
        }


@contextmanager
def _process_locally(
    settings: Settings,
    models: ModelBundle,
    sources: Sequence[Source],
    start_times: dict[str, float],
    flush_interval_seconds: float,
) -> Iterator[Iterable[ResultChunk]]:
    """A signal ends the chunks early. A camera that is not in `start_times` starts now."""
    stop_event = threading.Event()
    start_times = dict.fromkeys((source.camera for source in sources), time.time()) | start_times
    chunks = process_sources(
        Pipeline(models), sources, start_times, settings.max_fps, stop_event, flush_interval_seconds
    )
    with _handle_stop_signals(lambda *_: stop_event.set()):
        yield _report_progress("Tracking", prefetch_items(chunks, PREFETCHED_CHUNK_COUNT), sources)
    if stop_event.is_set():
        log.warning("Stopped; the results cover the frames read so far")


@contextmanager
def _process_on_cluster(
    ray_address: str,
    resume_directory: Path,
    settings: Settings,
    models: ModelBundle,
    sources: Sequence[Source],
    start_times: dict[str, float],
    flush_interval_seconds: float,
) -> Iterator[Iterable[ResultChunk]]:
    """The chunks are yielded only after every camera is done, since identities are assigned in chronological order."""
    from tracking.engines.ray_cluster.offline_job import OfflineTrackingJob

    settings_key = f"{version('crosscam')} {settings.model_dump_json(include=WORKER_SETTINGS)}"
    worker_config = build_worker_config(settings, models)
    job = OfflineTrackingJob(
        resume_directory, sources, start_times, time.time(), flush_interval_seconds, worker_config, settings_key
    )
    interrupt_event = threading.Event()

    def raise_interrupt(_signal_number: int, _frame: FrameType | None) -> None:
        interrupt_event.set()
        raise KeyboardInterrupt

    try:
        with _handle_stop_signals(raise_interrupt):
            with closing(job.process_cameras(ray_address)) as chunks:
                for _ in _report_progress("Tracking", chunks, job.list_unfinished_sources()):
                    # The job caches each chunk. Python discards an interrupt that is raised in one of Ray's finalizers.
                    if interrupt_event.is_set():
                        raise KeyboardInterrupt
            yield _report_progress("Storing", job.read_chunks(), sources)
    except KeyboardInterrupt:
        finished_count = len(sources) - len(job.list_unfinished_sources())
        raise UserError(
            f"stopped with {finished_count} of {len(sources)} cameras done; run the same command to resume"
        ) from None


@contextmanager
def _handle_stop_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Install `handler` for SIGINT and SIGTERM within the context."""
    previous_handlers = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def _report_progress(label: str, chunks: Iterable[ResultChunk], sources: Sequence[Source]) -> Iterator[ResultChunk]:
    frame_counts = [source.frame_count for source in sources]
    total_frame_count = sum(frame_counts) if all(frame_counts) else None
    with show_progress(label, total_frame_count) as advance_progress:
        for chunk in chunks:
            yield chunk
            advance_progress(chunk.frame_count)


def _write_results(directory: Path, gallery: Gallery, spool: ResultSpool, id_mode: IdMode) -> dict[str, list[Sighting]]:
    """Write each camera's rows and the report into `directory`, and return this run's sightings by camera."""
    sightings_by_camera = {}
    with gallery.read_transaction() as connection:
        for camera, time_range in spool.time_ranges.items():
            sighting_filter = SightingFilter(camera, min(time_range, default=0), max(time_range, default=0))
            candidates = chain.from_iterable(sightings.iterate_sighting_batches(connection, sighting_filter))
            sightings_by_camera[camera] = [sighting for sighting in candidates if spool.has_observations(sighting.key)]
            spool.write_rows(camera, sightings_by_camera[camera], id_mode, directory / f"{camera}.txt")
        report = render_tracking_report(connection, spool.time_ranges, list(chain(*sightings_by_camera.values())))
    (directory / REPORT_FILE_NAME).write_text(report, "utf-8", "replace")
    return sightings_by_camera


def _draw_video(
    source: Source,
    spool: ResultSpool,
    camera_sightings: Sequence[Sighting],
    id_mode: IdMode,
    output_path: Path,
    stop_event: threading.Event,
) -> None:
    """The file at `output_path` is incomplete if `stop_event` is set on return."""
    log.info("Drawing %s", output_path.name)
    names_by_id = {}
    if id_mode != "camera":  # In that mode the rows contain track ids.
        names_by_id = {sighting.identity_id: sighting.name for sighting in camera_sightings if sighting.name}
    video_paths = [source.recording_path] if source.recording_path else source.video_paths
    with closing(read_video_frames(source.camera, video_paths, 0)) as frames:
        tracked_frames = islice(frames, spool.frame_counts[source.camera])
        drawn_frames = takewhile(lambda _: not stop_event.is_set(), tracked_frames)
        write_annotated_video(drawn_frames, partial(spool.get_frame_rows, source.camera), names_by_id, output_path)


def _parse_start_times(start_arguments: Sequence[str], cameras: Sequence[str]) -> dict[str, float]:
    """Return Unix times by camera. CAMERA=TIME overrides TIME, which applies to all cameras, in either order."""
    start_times: dict[str, float] = {}
    for argument in sorted(start_arguments, key=lambda argument: "=" in argument):
        camera, _, time_text = argument.rpartition("=")
        if camera and camera not in cameras:
            raise UserError(f"--start names '{camera}', but the cameras are {', '.join(cameras)}")
        try:
            start_time = validate_start_time(parse_time(time_text))
        except ValueError as error:
            raise UserError(f"--start: {error}") from None
        start_times |= dict.fromkeys([camera] if camera else cameras, start_time)
    return start_times


def _list_previous_files(output_directory: Path, output_files: Sequence[str]) -> set[str]:
    """Return the names of the previous run's files. Raise if `output_files` would overwrite any other file."""
    if output_directory.is_file():
        raise UserError(f"--out {output_directory} is a file, not a directory")
    existing_files = {path.name for path in output_directory.glob("*")}
    try:
        previous_files = existing_files & set(json.loads((output_directory / MANIFEST_FILE_NAME).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        previous_files = set()
    if conflicting_files := (existing_files - previous_files) & set(output_files):
        conflicting_path = output_directory / min(conflicting_files)
        raise UserError(f"{conflicting_path} was not written by crosscam track; move it or choose another --out")
    return previous_files
