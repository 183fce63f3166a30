"""Tracks recordings on a cluster, with a task per camera. An interrupted job resumes with the unfinished cameras."""

import hashlib
import logging
import shutil
import sys
from collections import deque
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock, Timeout
from ray.exceptions import RayError, RayTaskError

from runtime.common.errors import UserError
from tracking.engines.offline import ResultChunk, validate_start_time
from tracking.engines.ray_cluster import result_cache
from tracking.engines.ray_cluster.nodes import connect_cluster
from tracking.engines.ray_cluster.resources import (
    ClusterCapacity,
    NodeResources,
    WorkerResources,
    compute_capacity,
    describe_missing_resource,
    get_node_resources,
)
from tracking.engines.ray_cluster.workers import Recording, WorkerConfig, forward_logs, process_recording
from tracking.video.source_discovery import Source

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
MAX_PENDING_CHUNKS = 4  # that a task may produce before this process has written them to disk
POLL_TIMEOUT_SECONDS = 1


@contextmanager
def open_resume_directory(directory: Path) -> Iterator[None]:
    """Create and lock the private `directory`. It is deleted only if the block succeeds."""
    directory.mkdir(0o700, exist_ok=True)
    directory.chmod(0o700)
    try:
        lock = FileLock(directory / "lock", timeout=0).acquire()
    except Timeout:
        raise UserError(f"another crosscam track is writing to {directory.parent}") from None
    with lock:
        for path in list(directory.iterdir()):
            if path.is_dir():  # a temporary directory of a run that was killed
                shutil.rmtree(path)
        yield
        shutil.rmtree(directory)


@dataclass(frozen=True)
class _Attempt:
    cache_path: Path
    writer: result_cache.ChunkFileWriter
    resources: WorkerResources
    number: int  # from 1


class OfflineTrackingJob:
    """Each camera's results are cached in a file that is named after a digest of all inputs and of the file format.

    A file from other inputs, or from a version with another format, is therefore deleted unread.
    """

    def __init__(
        self,
        directory: Path,
        sources: Sequence[Source],
        start_times: Mapping[str, float],
        default_start_time: float,
        flush_interval_seconds: float,
        worker_config: WorkerConfig,
        settings_key: str,
    ) -> None:
        """Plan the job, and delete the stale files in `directory`.

        A camera that is not in `start_times` begins at `default_start_time`, or at that of the run which is resumed.
        `settings_key` must change whenever a setting that affects the results does.
        """
        self._directory = directory
        self._flush_interval_seconds = flush_interval_seconds
        self._worker_config = worker_config
        self._settings_key = settings_key

        self._recordings: dict[Path, Recording] = {}  # by cache path
        start_time_path = directory / "start"
        with suppress(FileNotFoundError, ValueError):
            previous_start_time = validate_start_time(float(start_time_path.read_text()))
            self._recordings = self._plan_recordings(sources, start_times, previous_start_time)
        if not any(path.exists() for path in self._recordings):
            self._recordings = self._plan_recordings(sources, start_times, default_start_time)
            start_time_path.write_text(repr(default_start_time))
        self._delete_stale_files()

    def list_unfinished_sources(self) -> list[Source]:
        return [recording.source for path, recording in self._recordings.items() if not path.exists()]

    def process_cameras(self, address: str) -> Generator[ResultChunk, None, None]:
        """Track every unfinished camera on the cluster at `address`.

        Chunks are yielded in order of arrival, retries included, so they serve only to show progress.
        """
        pending_attempts = deque((path, 1) for path in self._recordings if not path.exists())
        if finished_count := len(self._recordings) - len(pending_attempts):
            log.info("Resuming: %d of %d cameras are done", finished_count, len(self._recordings))
        if not pending_attempts:
            return
        with redirect_stdout(sys.stderr), connect_cluster(address):  # Ray prints warnings to standard output
            attempts_by_task: dict[Any, _Attempt] = {}
            while pending_attempts or attempts_by_task:
                nodes = get_node_resources().values()
                capacity = self._compute_capacity(nodes, len(pending_attempts) + len(attempts_by_task))
                while pending_attempts and len(attempts_by_task) < capacity.worker_count:
                    cache_path, number = pending_attempts.popleft()
                    task = self._launch_task(self._recordings[cache_path], capacity.resources)
                    writer = result_cache.ChunkFileWriter(cache_path)
                    attempts_by_task[task] = _Attempt(cache_path, writer, capacity.resources, number)
                yield from self._receive_chunks(attempts_by_task, pending_attempts)
                for task, attempt in attempts_by_task.items():
                    if not attempt.resources.fits_any_node(nodes):  # it would wait indefinitely for a dead node
                        ray.cancel(task)

    def read_chunks(self) -> Iterator[ResultChunk]:
        """Return the chunks of all cameras, merged in time order. Every camera must be finished."""
        start_time = min(recording.start_time for recording in self._recordings.values())
        camera_chunks = map(result_cache.read_chunk_file, self._recordings)
        return result_cache.merge_chunks(camera_chunks, start_time, self._flush_interval_seconds)

    def _plan_recordings(
        self, sources: Sequence[Source], start_times: Mapping[str, float], default_start_time: float
    ) -> dict[Path, Recording]:
        recordings = {}
        for source in sources:
            file_stats = {path.absolute(): path.stat() for path in source.video_paths}
            recording = Recording(
                source=replace(source, video_paths=tuple(file_stats)),
                file_sizes=tuple(stat.st_size for stat in file_stats.values()),
                start_time=start_times.get(source.camera, default_start_time),
                flush_interval_seconds=self._flush_interval_seconds,
            )
            modification_times = [stat.st_mtime_ns for stat in file_stats.values()]
            fingerprints = self._worker_config.fingerprints
            cache_key = (result_cache.FORMAT_VERSION, recording, modification_times, fingerprints, self._settings_key)
            digest = hashlib.sha256(ascii(cache_key).encode()).hexdigest()
            recordings[self._directory / f"{digest}.done"] = recording
        return recordings

    def _delete_stale_files(self) -> None:
        stale_paths = set(self._directory.glob("*.done")) - set(self._recordings)
        if stale_paths:
            log.warning(
                "The video files, models, settings or crosscam version have changed for %d finished cameras",
                len(stale_paths),
            )
        for path in (*stale_paths, *self._directory.glob("*.part")):
            path.unlink()

    def _compute_capacity(self, nodes: Collection[NodeResources], camera_count: int) -> ClusterCapacity:
        """Parallel cameras scale better than threads, so additional threads use only the CPUs that would be idle."""
        device = self._worker_config.device
        cpu_count = int(sum(node.get("CPU", 0) for node in nodes))
        thread_count = self._worker_config.thread_count or max(1, cpu_count // camera_count)
        if capacity := compute_capacity(nodes, device, thread_count):
            return capacity
        raise UserError(f"{describe_missing_resource(device)}; add such a node and run the same command again")

    def _launch_task(self, recording: Recording, resources: WorkerResources) -> Any:
        """Return Ray's generator of the task's results."""
        options = resources.build_ray_options()
        # Ray's retry would continue after the received chunks, but another CPU may produce slightly different tracks.
        options["max_retries"] = 0
        options["_generator_backpressure_num_objects"] = MAX_PENDING_CHUNKS
        return ray.remote(process_recording).options(**options).remote(self._worker_config, resources, recording)

    def _receive_chunks(
        self, attempts_by_task: dict[Any, _Attempt], pending_attempts: deque[tuple[Path, int]]
    ) -> Iterator[ResultChunk]:
        """Cache and yield the next results. Remove the tasks that have ended, and queue a retry of each failed task."""
        ready_tasks: list[Any] = ray.wait(list(attempts_by_task), timeout=POLL_TIMEOUT_SECONDS)[0]
        for task in ready_tasks:
            attempt = attempts_by_task[task]
            try:
                chunk, log_lines = ray.get(next(task))
            except StopIteration:
                del attempts_by_task[task]
                attempt.writer.commit_file()
                log.info("Camera %s is done", self._recordings[attempt.cache_path].source.camera)
            except RayError as error:
                del attempts_by_task[task]
                self._check_retry(attempt, error)
                pending_attempts.append((attempt.cache_path, attempt.number + 1))
            else:
                forward_logs(log_lines)
                attempt.writer.append_chunk(chunk)
                yield chunk

    def _check_retry(self, attempt: _Attempt, error: RayError) -> None:
        """Raise UserError unless `attempt`, which failed with `error`, may be retried."""
        camera = self._recordings[attempt.cache_path].source.camera
        if isinstance(error, RayTaskError) and isinstance(error.cause, UserError):
            raise UserError(str(error.cause)) from None
        if attempt.number == MAX_ATTEMPTS:
            raise UserError(f"the camera {camera} failed on {MAX_ATTEMPTS} workers, last with: {error}") from None
        log.warning("Camera %s lost its worker (%s), and starts again", camera, type(error).__name__)
