"""The cluster engine: runs each group of cameras on a Ray actor, and replaces an actor that fails."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from runtime.common.errors import UserError
from runtime.common.periodic_task import PeriodicTask
from runtime.common.records import Camera, SightingUpdate
from tracking.engines.base import PreviewFrame, buffer_updates
from tracking.engines.ray_cluster.nodes import connect_cluster
from tracking.engines.ray_cluster.resources import (
    ClusterCapacity,
    WorkerResources,
    compute_capacity,
    describe_missing_resource,
    get_node_resources,
)
from tracking.engines.ray_cluster.workers import CameraWorker, EngineUpdate, WorkerConfig, forward_logs
from tracking.video.stream_reader import CameraHealth, FailureCause

log = logging.getLogger(__name__)

DEFAULT_THREAD_COUNT = 2
MAX_CONCURRENT_CALLS = 3  # per actor, so that previews do not wait for a poll
POLL_INTERVAL_SECONDS = 0.4
POLL_TIMEOUT_SECONDS = 0.1  # after which a poll leaves the outstanding responses to the next poll
FETCH_TIMEOUT_SECONDS = 2
CLOSE_TIMEOUT_SECONDS = 5
HEARTBEAT_TIMEOUT_SECONDS = 15  # after which a worker counts as dead, even if Ray has not reported it
HEALTH_TIMEOUT_SECONDS = 7  # after which the health that an unresponsive worker last reported no longer counts
PLACEMENT_TIMEOUT_SECONDS = 20  # after which a worker is assumed to be waiting for CPUs that other jobs hold
LOAD_TIMEOUT_SECONDS = 300
FAILURE_TIMEOUT_SECONDS = 30  # of failing or hung analysis on all its cameras, after which a worker is replaced
NODE_RETRY_DELAY_SECONDS = 60  # before a refused node is tried again
STARTING_HEALTH = CameraHealth("connecting", "waiting for a worker to start")


class WorkerState(Enum):
    PLACING = auto()  # Ray is choosing a node and starting the process
    LOADING = auto()  # the worker is loading its models
    RUNNING = auto()
    CLOSING = auto()  # the worker is closing its sightings


@dataclass
class _Worker:
    actor: Any
    resources: WorkerResources
    is_oversubscribed: bool
    pending_call: Any  # a Ray object reference, or None between polls
    state: WorkerState = WorkerState.PLACING
    call_time: float = field(default_factory=time.monotonic)
    open_updates: dict[str, SightingUpdate] = field(default_factory=dict)  # closed here if the worker dies

    def record_call(self, state: WorkerState, pending_call: Any) -> None:
        self.state = state
        self.pending_call = pending_call
        self.call_time = time.monotonic()


@dataclass
class _CameraGroup:
    cameras: dict[str, Camera] = field(default_factory=dict)  # replaced whole, because other threads read it
    worker: _Worker | None = None
    health: dict[str, CameraHealth] = field(default_factory=dict)
    default_health: CameraHealth = STARTING_HEALTH  # of the cameras that no worker reports on
    failed_placement: ClusterCapacity | None = None  # a capacity with free slots, in which Ray placed no worker


class _NodeRefusal(NamedTuple):
    time: float
    reason: str


class ClusterEngine:
    """Implements `Engine`. A background thread makes all Ray calls but previews, so a slow node blocks no caller."""

    def __init__(self, address: str, worker_config: WorkerConfig, cameras_per_worker: int) -> None:
        self._worker_config = worker_config
        self._cameras_per_worker = cameras_per_worker
        self._lock = threading.Lock()  # guards the list of groups, their cameras, and the buffered updates
        self._groups: list[_CameraGroup] = []
        self._updates: dict[str, SightingUpdate] = {}
        self._refusals: dict[str, _NodeRefusal] = {}  # by node id
        self._connection = ExitStack()
        self._connection.enter_context(connect_cluster(address))
        self._actor_class: Any = ray.remote(CameraWorker)
        self._heartbeat_time = time.monotonic()
        self._reconcile_task = PeriodicTask("cluster", self._reconcile_workers, POLL_INTERVAL_SECONDS)

    def set_cameras(self, cameras: Sequence[Camera]) -> None:
        unassigned_cameras = {camera.name: camera for camera in cameras}
        with self._lock:
            for group in self._groups:
                group.cameras = {
                    name: unassigned_cameras.pop(name) for name in group.cameras if name in unassigned_cameras
                }
            for name, camera in unassigned_cameras.items():
                group = self._find_or_create_group()
                group.cameras = group.cameras | {name: camera}

    def drain_updates(self) -> list[SightingUpdate]:
        with self._lock:
            updates = list(self._updates.values())
            self._updates.clear()
        return updates

    def get_health(self) -> dict[str, CameraHealth]:
        with self._lock:
            health = {
                name: group.health.get(name, group.default_health) for group in self._groups for name in group.cameras
            }
        if time.monotonic() - self._heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS:  # Ray's calls hang without its head
            return dict.fromkeys(health, CameraHealth("offline", "the cluster's head does not answer", cause="worker"))
        return health

    def get_preview(self, camera: str) -> PreviewFrame | None:
        for group in self._groups:
            if camera in group.cameras and camera in group.health and (worker := group.worker):
                with suppress(RayError):
                    return ray.get(worker.actor.get_preview.remote(camera), timeout=FETCH_TIMEOUT_SECONDS)
        return None

    def close(self) -> list[SightingUpdate]:
        with self._connection:
            self._reconcile_task.stop()
            self.set_cameras([])
            deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
            while any(group.worker for group in self._groups) and time.monotonic() < deadline:
                self._poll_workers(None)
            for group in self._groups:
                self._stop_worker(group)
        return self.drain_updates()

    def _find_or_create_group(self) -> _CameraGroup:
        """Return a group with fewer than `cameras_per_worker` cameras. The caller holds the lock."""
        for group in self._groups:
            if len(group.cameras) < self._cameras_per_worker:
                return group
        new_group = _CameraGroup()
        self._groups = [*self._groups, new_group]
        return new_group

    def _reconcile_workers(self) -> None:
        """Start a worker for each group that lacks it, and poll all workers."""
        with self._lock:
            self._groups = [group for group in self._groups if group.cameras or group.worker]
        capacity = self._refresh_capacity() if self._groups else None
        for group in self._groups:
            if group.failed_placement != capacity:
                group.failed_placement = None
            if group.cameras and not group.worker:
                self._start_worker(group, capacity)
        self._poll_workers(capacity)
        self._heartbeat_time = time.monotonic()

    def _refresh_capacity(self) -> ClusterCapacity | None:
        """A refused node is retried only if no other is usable; otherwise cameras would keep moving to it."""
        nodes = get_node_resources()
        now = time.monotonic()
        usable_nodes = [resources for node_id, resources in nodes.items() if node_id not in self._refusals]
        thread_count = self._worker_config.thread_count or DEFAULT_THREAD_COUNT
        capacity = compute_capacity(usable_nodes, self._worker_config.device, thread_count)
        self._refusals = {
            node_id: refusal
            for node_id, refusal in self._refusals.items()
            if node_id in nodes and (capacity or now - refusal.time < NODE_RETRY_DELAY_SECONDS)
        }
        return capacity

    def _start_worker(self, group: _CameraGroup, capacity: ClusterCapacity | None) -> None:
        if capacity is None:
            reasons = [refusal.reason for refusal in self._refusals.values()]
            reason = reasons[0] if reasons else describe_missing_resource(self._worker_config.device)
            group.default_health = _build_waiting_health(reason)
            return
        is_oversubscribed = self._count_free_slots(capacity) <= 0 or group.failed_placement is not None
        if is_oversubscribed:
            log.warning("The cluster is full, so %s must share CPUs with others", ", ".join(group.cameras))
        options = capacity.resources.build_ray_options(is_oversubscribed, self._refusals)
        actor = self._actor_class.options(max_concurrency=MAX_CONCURRENT_CALLS, **options).remote()
        group.worker = _Worker(actor, capacity.resources, is_oversubscribed, actor.__ray_ready__.remote())
        if group.default_health.state == "offline":
            group.default_health = replace(STARTING_HEALTH, state="offline", cause=group.default_health.cause)

    def _count_free_slots(self, capacity: ClusterCapacity) -> int:
        """The result is negative if a node has died whose workers have not been stopped yet."""
        workers = [group.worker for group in self._groups if group.worker and not group.worker.is_oversubscribed]
        used_count = sum(worker.resources.uses_gpu == capacity.resources.uses_gpu for worker in workers)
        return capacity.worker_count - used_count

    def _poll_workers(self, capacity: ClusterCapacity | None) -> None:
        """Send each idle worker its next call, and handle the responses that arrive within POLL_TIMEOUT_SECONDS."""
        assignments = [(group, group.worker) for group in self._groups if group.worker]
        for group, worker in assignments:
            if worker.state is WorkerState.RUNNING and worker.pending_call is None:
                # Workers migrate one at a time, so that two do not leave for the same free slot.
                is_stable = all(other.state is WorkerState.RUNNING for _, other in assignments)
                if not group.cameras or (capacity and is_stable and self._should_migrate(group, worker, capacity)):
                    worker.record_call(WorkerState.CLOSING, worker.actor.close_engine.remote())
                else:
                    cameras = list(group.cameras.values())
                    worker.record_call(WorkerState.RUNNING, worker.actor.poll_engine.remote(cameras))
        calls = [worker.pending_call for _, worker in assignments]
        if not calls:
            return
        completed_calls = set(ray.wait(calls, num_returns=len(calls), timeout=POLL_TIMEOUT_SECONDS)[0])
        for group, worker in assignments:
            if worker.pending_call in completed_calls:
                self._receive_response(group, worker)
            else:
                self._check_timeouts(group, worker, capacity)

    def _should_migrate(self, group: _CameraGroup, worker: _Worker, capacity: ClusterCapacity) -> bool:
        """Return whether `worker` is oversubscribed or lacks an available GPU, and a slot is free."""
        is_degraded = worker.is_oversubscribed or (capacity.resources.uses_gpu and not worker.resources.uses_gpu)
        return is_degraded and not group.failed_placement and self._count_free_slots(capacity) > 0

    def _receive_response(self, group: _CameraGroup, worker: _Worker) -> None:
        try:
            response = ray.get(worker.pending_call, timeout=FETCH_TIMEOUT_SECONDS)
        except RayError as error:
            self._handle_worker_error(group, error)
            return
        if worker.state is WorkerState.PLACING:
            start_call = worker.actor.start_engine.remote(self._worker_config, worker.resources)
            worker.record_call(WorkerState.LOADING, start_call)
        else:
            self._apply_engine_update(group, worker, response)

    def _handle_worker_error(self, group: _CameraGroup, error: RayError) -> None:
        cause = error.cause if isinstance(error, RayTaskError) else None
        if isinstance(cause, UserError):
            self._refusals[str(cause.details["node"])] = _NodeRefusal(time.monotonic(), str(cause))
            self._stop_worker(group, str(cause))
        elif cause:
            self._stop_worker(group, f"the previous worker failed with {cause!r}")
        else:
            self._stop_worker(group, "the previous worker died")

    def _apply_engine_update(self, group: _CameraGroup, worker: _Worker, response: EngineUpdate) -> None:
        forward_logs(response.log_lines)
        self._buffer_updates(response.updates)
        latest_updates = worker.open_updates | {update.key: update for update in response.updates}
        worker.open_updates = {key: update for key, update in latest_updates.items() if update.open}
        if worker.state is WorkerState.CLOSING:
            self._stop_worker(group)
        elif response.failure_seconds > FAILURE_TIMEOUT_SECONDS:  # only a new process recovers a lost CUDA context
            reason = f"the previous worker analyzed no frame for {FAILURE_TIMEOUT_SECONDS} s"
            self._stop_worker(group, reason, "analysis")
        else:
            worker.state = WorkerState.RUNNING
            worker.pending_call = None
            group.health = response.health
            group.default_health = CameraHealth("connecting")

    def _check_timeouts(self, group: _CameraGroup, worker: _Worker, capacity: ClusterCapacity | None) -> None:
        elapsed_seconds = time.monotonic() - worker.call_time
        is_placing = worker.state is WorkerState.PLACING
        if worker.state in (WorkerState.RUNNING, WorkerState.CLOSING):
            if elapsed_seconds > HEALTH_TIMEOUT_SECONDS:
                group.health = dict.fromkeys(group.cameras, _build_waiting_health("the current worker does not answer"))
            if elapsed_seconds > HEARTBEAT_TIMEOUT_SECONDS:
                self._stop_worker(group, "the previous worker stopped answering")
        elif not group.cameras or (is_placing and self._has_lost_slot(worker, capacity)):
            self._stop_worker(group)
        elif elapsed_seconds > LOAD_TIMEOUT_SECONDS:
            self._stop_worker(group, "the previous worker did not start")
        elif is_placing and not worker.is_oversubscribed and elapsed_seconds > PLACEMENT_TIMEOUT_SECONDS:
            group.failed_placement = capacity
            self._stop_worker(group)

    def _has_lost_slot(self, worker: _Worker, capacity: ClusterCapacity | None) -> bool:
        """Return whether `worker` was sized for a node that Ray has since reported dead."""
        if capacity is None or capacity.resources != worker.resources:
            return True
        return not worker.is_oversubscribed and self._count_free_slots(capacity) < 0

    def _stop_worker(self, group: _CameraGroup, failure_reason: str = "", cause: FailureCause = "worker") -> None:
        """Kill the group's worker, if it has any, and close the sightings that it left open."""
        worker = group.worker
        if worker is None:
            return
        if failure_reason:
            log.warning("Waiting for a worker for %s: %s", ", ".join(group.cameras), failure_reason)
            group.default_health = _build_waiting_health(failure_reason, cause)
        elif group.default_health.state != "offline":
            group.default_health = STARTING_HEALTH
        group.worker = None
        group.health = {}
        self._buffer_updates([replace(update, open=False) for update in worker.open_updates.values()])
        ray.kill(worker.actor)

    def _buffer_updates(self, updates: Sequence[SightingUpdate]) -> None:
        with self._lock:
            buffer_updates(self._updates, updates)


def _build_waiting_health(reason: str, cause: FailureCause = "worker") -> CameraHealth:
    return CameraHealth("offline", f"waiting for a worker: {reason}", cause=cause)
