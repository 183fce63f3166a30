"""Starts Ray's processes on this machine and connects to them. All use of Ray's private API is in this module."""

import ipaddress
import logging
import os
import re
import secrets
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._common.utils import get_default_system_temp_dir
from ray._private import ray_constants
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader, GcsClient  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError, RpcError
from ray.job_config import JobConfig

from runtime.common.errors import UserError

log = logging.getLogger(__name__)

LOCAL_ADDRESS = "local"
LOOPBACK_IP = "127.0.0.1"
OBJECT_STORE_BYTES = 200 * 2**20  # results only pass through the store; Ray's default is 30% of the memory
MAX_LOG_FILE_BYTES = 20 * 2**20
CONNECT_TIMEOUT_SECONDS = 10
# Ray's defaults take over a minute to detect a node that has lost power. These values take 15 s.
HEALTH_CHECKS = {"health_check_period_ms": 1000, "health_check_timeout_ms": 2000, "health_check_failure_threshold": 5}
TOKEN_HINT = "set RAY_AUTH_TOKEN to the same secret on every machine, such as the output of `openssl rand -hex 32`"


class _NodeWithoutApiServer(Node):
    def start_api_server(self, **_: Any) -> None:
        """Even without the dashboard and usage statistics, that server contacts cloud metadata and telemetry hosts."""


@contextmanager
def connect_cluster(address: str) -> Iterator[None]:
    """Connect this process to the cluster whose head is at `address`, or to a new one if that is LOCAL_ADDRESS.

    Ray needs a node on the driver's machine, so this starts the whole cluster, or else a node without resources.
    """
    if address == LOCAL_ADDRESS:
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        AuthenticationTokenLoader.instance().reset_cache()
        node_context = _start_head_node(LOOPBACK_IP, 0)
    else:
        node_context = _start_member_node(address, cpu_count=0, gpu_count=0)
    with node_context as node:
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(
                node.address,
                logging_level=logging.WARNING,
                log_to_driver=False,
                job_config=JobConfig(_client_job=True),  # or workers would import from the working directory first
                _node_ip_address=node.node_ip_address,
                _temp_dir=node.get_temp_dir_path(),  # distinguishes this node from others on the machine
            )
            signal.signal(signal.SIGTERM, sigterm_handler)  # ray.init replaced it
            log.info("Connected to the Ray cluster at %s", node.address)
            yield
        finally:
            ray.shutdown()


def run_node(address: str, is_head: bool, cpu_count: int | None, gpu_count: int | None) -> None:
    """Run a node until it is interrupted. `address` is the head's HOST:PORT. A count of None offers all devices."""
    if is_head:
        node_context = _start_head_node(*_resolve_address(address), cpu_count, gpu_count)
    else:
        node_context = _start_member_node(address, cpu_count, gpu_count)
    with node_context as node:
        log.info("This node is %s the Ray cluster at %s", "the head of" if is_head else "in", node.address)
        while not (dead_processes := node.dead_processes()):
            time.sleep(1)
    process_type, _ = dead_processes[0]
    raise UserError(f"Ray's {process_type} has stopped" + ("" if is_head else "; is the head still running?"))


def check_node(address: str) -> None:
    """Raise UserError unless the head at `address` reports a live node on this machine."""
    hostname = socket.gethostname()
    if not any(node.node_manager_hostname == hostname for node in _list_live_nodes(*_resolve_address(address))):
        raise UserError(f"the cluster at {address} has no live node on {hostname}")


@contextmanager
def _start_head_node(ip: str, port: int, cpu_count: int | None = None, gpu_count: int | None = None) -> Iterator[Node]:
    _check_authentication()
    try:
        socket.create_server((ip, port)).close()
    except OSError as error:
        raise UserError(f"cannot listen on {ip} port {port}: {os.strerror(error.errno or 0)}") from None
    with _start_node(ip, cpu_count, gpu_count, gcs_server_port=port, _system_config=dict(HEALTH_CHECKS)) as node:
        yield node


@contextmanager
def _start_member_node(address: str, cpu_count: int | None, gpu_count: int | None) -> Iterator[Node]:
    head_ip, port = _resolve_address(address)
    live_nodes = _list_live_nodes(head_ip, port)
    if head_ip == LOOPBACK_IP:  # a head on this machine may have members elsewhere, which must reach this node too
        head_ip = next((node.node_manager_address for node in live_nodes if node.is_head_node), head_ip)
    with _start_node(_find_local_ip(head_ip, port), cpu_count, gpu_count, gcs_address=f"{head_ip}:{port}") as node:
        yield node


@contextmanager
def _start_node(ip: str, cpu_count: int | None, gpu_count: int | None, **role_parameters: Any) -> Iterator[Node]:
    """The node's processes end with this process, even if it is killed."""
    os.environ.setdefault("RAY_ROTATION_MAX_BYTES", str(MAX_LOG_FILE_BYTES))
    os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's default of 15, any other job starves the cameras
    directory = Path(tempfile.mkdtemp(prefix="ray-", dir=get_default_system_temp_dir()))
    parameters = RayParams(
        node_ip_address=ip,
        num_cpus=cpu_count,
        num_gpus=gpu_count,
        object_store_memory=OBJECT_STORE_BYTES,
        temp_dir=str(directory),
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,  # disables the autoscaler
        **role_parameters,
    )
    try:
        node = _NodeWithoutApiServer(parameters, head="gcs_address" not in role_parameters, shutdown_at_exit=False)
    except Exception as error:  # Ray raises the base class
        raise UserError(f"Ray did not start: {error} (its logs are in {directory})") from None
    try:
        yield node
    finally:
        dead_processes = node.dead_processes()
        node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
        if dead_processes:
            log.error("Ray's logs are kept in %s", directory)
        else:
            shutil.rmtree(directory, ignore_errors=True)


def _find_local_ip(head_ip: str, port: int) -> str:
    """Return the address from which this machine reaches the head."""
    with socket.create_connection((head_ip, port), CONNECT_TIMEOUT_SECONDS) as connection:
        return connection.getsockname()[0]


def _resolve_address(address: str) -> tuple[str, int]:
    """Return the IP address and the port of HOST:PORT."""
    match = re.fullmatch(r"(?P<host>[\w.-]+):(?P<port>\d+)", address)
    if not match or not 1024 <= int(match["port"]) <= 65535:
        raise UserError(f"a cluster's address is its head's HOST:PORT, with a port from 1024, not '{address}'")
    try:
        ip = ipaddress.ip_address(socket.gethostbyname(match["host"]))
    except OSError as error:
        raise UserError(f"cannot find the host {match['host']}: {error.strerror}") from None
    if ip.is_unspecified:
        raise UserError(f"give the address at which other machines reach the head, not {ip}")
    return LOOPBACK_IP if ip.is_loopback else str(ip), int(match["port"])


def _check_authentication() -> None:
    """Every node start and every query passes this check before it opens a socket."""
    # With its defaults, Ray accepts unauthenticated jobs and replaces a loopback address with a public interface's.
    if ray_constants.ENABLE_RAY_CLUSTER or not is_token_auth_enabled():
        raise RuntimeError("runtime.process_setup.configure_environment() must be called before Ray is imported")
    if not AuthenticationTokenLoader.instance().has_token(ignore_auth_mode=True):
        raise UserError(f"a Ray cluster needs a token: {TOKEN_HINT}")


def _list_live_nodes(head_ip: str, port: int) -> list[Any]:
    _check_authentication()
    try:
        _find_local_ip(head_ip, port)  # fails immediately if nothing listens, whereas Ray would retry
        nodes = GcsClient(address=f"{head_ip}:{port}").get_all_node_info(timeout=CONNECT_TIMEOUT_SECONDS)
    except AuthenticationError:
        raise UserError(f"the Ray cluster at {head_ip}:{port} refused the token: {TOKEN_HINT}") from None
    except (OSError, RpcError) as error:
        raise UserError(f"no Ray cluster answers at {head_ip}:{port}: {error}") from None
    return [node for node in nodes.values() if node.state == node.ALIVE]
