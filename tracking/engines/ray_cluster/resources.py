"""The resources that a worker requests, and the cluster's capacity for such workers. Ray chooses their nodes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from runtime.device import DeviceChoice

WORKERS_PER_GPU = 4
# Workers reserve 99% of their CPUs and GPU fraction, so that oversubscribed workers can still be scheduled.
RESERVED_FRACTION = 0.99
OVERSUBSCRIBED_REQUEST = 0.001

NodeResources = Mapping[str, float]
"""Ray's resource amounts of a node, such as {"CPU": 8, "GPU": 1}."""


@dataclass(frozen=True)
class WorkerResources:
    thread_count: int
    uses_gpu: bool

    def fits_any_node(self, nodes: Collection[NodeResources]) -> bool:
        return any(node.get("CPU", 0) >= self.thread_count and node.get("GPU", 0) >= self.uses_gpu for node in nodes)

    def build_ray_options(
        self, is_oversubscribed: bool = False, excluded_node_ids: Collection[str] = ()
    ) -> dict[str, Any]:
        """Return the options of an actor or a task.

        An oversubscribed worker fits on a node that is fully reserved, but not on a node that has no CPUs.
        """
        cpu_request = OVERSUBSCRIBED_REQUEST if is_oversubscribed else self.thread_count * RESERVED_FRACTION
        gpu_request = OVERSUBSCRIBED_REQUEST if is_oversubscribed else RESERVED_FRACTION / WORKERS_PER_GPU
        label_selector = {"ray.io/node-id": f"!in({','.join(excluded_node_ids)})"} if excluded_node_ids else None
        return {
            "num_cpus": cpu_request,
            "num_gpus": gpu_request if self.uses_gpu else 0,
            "scheduling_strategy": "SPREAD",
            "label_selector": label_selector,
        }


@dataclass(frozen=True)
class ClusterCapacity:
    resources: WorkerResources
    worker_count: int  # with those resources each


def get_node_resources() -> dict[str, NodeResources]:
    """Return the resources of each live node, by node id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def compute_capacity(
    nodes: Collection[NodeResources], device: DeviceChoice, thread_count: int
) -> ClusterCapacity | None:
    """Return the capacity of the GPU nodes if `device` allows and any exist, else of all nodes, or None if it is zero.

    A worker gets fewer than `thread_count` threads if no node has that many CPUs for it.
    """
    usable_nodes = [node for node in nodes if node.get("CPU", 0) >= 1]
    gpu_nodes = [(int(node["CPU"]), int(node["GPU"]) * WORKERS_PER_GPU) for node in usable_nodes if _has_gpu(node)]
    if device != "cpu" and gpu_nodes:
        max_thread_count = max(cpu_count // slot_count for cpu_count, slot_count in gpu_nodes)
        thread_count = max(1, min(thread_count, max_thread_count))
        worker_count = sum(min(cpu_count // thread_count, slot_count) for cpu_count, slot_count in gpu_nodes)
        return ClusterCapacity(WorkerResources(thread_count, uses_gpu=True), worker_count)
    if device == "cuda" or not usable_nodes:
        return None
    cpu_counts = [int(node["CPU"]) for node in usable_nodes]
    thread_count = min(thread_count, max(cpu_counts))
    worker_count = sum(cpu_count // thread_count for cpu_count in cpu_counts)
    return ClusterCapacity(WorkerResources(thread_count, uses_gpu=False), worker_count)


def describe_missing_resource(device: DeviceChoice) -> str:
    return f"the cluster has no node with {'a GPU' if device == 'cuda' else 'CPUs'}"


def _has_gpu(node: NodeResources) -> bool:
    return node.get("GPU", 0) >= 1
