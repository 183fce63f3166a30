"""Ray clusters on loopback, made of real `crosscam node` processes."""

import ipaddress
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.processes import CROSSCAM_EXECUTABLE, find_free_port, wait_until


@pytest.fixture
def ray_directory(monkeypatch):
    """A directory for Ray's logs. The paths of pytest's directories are too long for its Unix sockets."""
    directory = Path(tempfile.mkdtemp())
    monkeypatch.setenv("RAY_TMPDIR", str(directory))
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    yield directory
    shutil.rmtree(directory)


@contextmanager
def run_command(*arguments, log_path, **popen_options):
    """Run `crosscam` with `arguments` in the background, and terminate it when the block ends."""
    command = [CROSSCAM_EXECUTABLE, *map(str, arguments)]
    with Path(log_path).open("w") as log_file:
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file, **popen_options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(30)


@contextmanager
def run_node(address, *options):
    log_path = Path(f"node-{secrets.token_hex(4)}.log")
    with run_command("node", address, *options, log_path=log_path) as process:
        wait_until(lambda: "This node is" in log_path.read_text() or process.poll() is not None)
        assert process.poll() is None, log_path.read_text()
        yield process


@pytest.fixture
def two_nodes(ray_directory):
    """The address, the head's process and the member's process. Each node has 1 CPU."""
    address = f"127.0.0.1:{find_free_port()}"
    resource_options = ("--cpus", 1, "--gpus", 0)
    with run_node(address, "--head", *resource_options) as head, run_node(address, *resource_options) as member:
        yield address, head, member


def get_process_tree(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def list_workers(process, title="ray::CameraWorker"):
    return filter_by_title(get_process_tree(process), title)


def filter_by_title(processes, title):
    """Ray names each process after what it runs. `title` is a prefix, or a tuple of prefixes."""
    matching_processes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()).startswith(title):
                matching_processes.append(process)
    return matching_processes


def filter_running(processes):
    running_processes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running_processes.append(process)
    return running_processes


def kill_process_tree(process):
    kill_processes(get_process_tree(process))


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def list_socket_addresses(root_process):
    """Return the local and remote IP addresses of every socket of `root_process` and its descendants."""
    addresses = set()
    for process in filter_running(get_process_tree(root_process)):
        for connection in process.net_connections():
            endpoints = filter(None, (connection.laddr, connection.raddr))
            addresses |= {ipaddress.ip_address(endpoint.ip) for endpoint in endpoints}
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}
