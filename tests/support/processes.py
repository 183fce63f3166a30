"""Subprocess helpers: the CLI, the service, PostgreSQL and an RTSP server."""

import itertools
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import httpx
import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
CROSSCAM_EXECUTABLE = Path(sys.executable).with_name("crosscam")
API_KEY = "a-key-for-tests"
POLL_INTERVAL_SECONDS = 0.1
# Above the ports of Ray's workers and below the ephemeral ports, so that no other socket is assigned one of them.
SERVER_PORTS = range(20_000, 32_768)


def run_crosscam(*arguments, executable=CROSSCAM_EXECUTABLE, **environment):
    """Run the CLI with the additional variables in `environment`, and return the CompletedProcess."""
    command = [executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=600)


def require_executable(name):
    """Return the path of the executable `name`. If it is missing, skip the test, or fail it in CI."""
    if path := shutil.which(name):
        return path
    message = f"{name} is not on PATH; `make test` installs it"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def _iterate_worker_ports():
    """Cycle through this xdist worker's share of SERVER_PORTS, in random order."""
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    ports = list(SERVER_PORTS[worker_index % worker_count :: worker_count])
    random.Random().shuffle(ports)
    return itertools.cycle(ports)


_worker_ports = _iterate_worker_ports()


def find_free_port():
    """Return a loopback port that stays free until the caller's server binds it, which can be seconds later."""
    for port in itertools.islice(_worker_ports, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"no free port in {SERVER_PORTS} after 100 attempts")


def wait_until(condition, timeout_seconds=90):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} seconds"
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


def is_port_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_process(command, port, log_path, **environment):
    """Start `command`, yield the process once it listens on `port`, and terminate it on exit."""
    with log_path.open("a") as log_file:
        arguments = list(map(str, command))
        process = subprocess.Popen(arguments, stdout=log_file, stderr=log_file, env=os.environ | environment)
    try:
        wait_until(lambda: is_port_listening(port) or process.poll() is not None)
        assert process.poll() is None, log_path.read_text()
        yield process
    finally:
        process.terminate()
        process.wait(30)


@contextmanager
def run_service(*arguments, api_key=API_KEY, executable=CROSSCAM_EXECUTABLE, **environment):
    """Start a CLI command that serves HTTP, and yield its process and a client. Output goes to service.log."""
    port = find_free_port()
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
    if api_key:
        client.headers["Authorization"] = f"Bearer {api_key}"
    command = [executable, *arguments, "--port", port]
    with client, run_process(command, port, Path("service.log"), CROSSCAM_API_KEY=api_key, **environment) as process:
        assert client.get("/health").status_code == 200
        yield process, client


@contextmanager
def run_postgres_server():
    """Start PostgreSQL in a temporary directory, and yield its URL without a database name."""
    port = find_free_port()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    bin_directory = Path(require_executable("pg_ctl")).resolve().parent
    with tempfile.TemporaryDirectory() as data_directory:

        def run_command(name, *arguments):
            command = [bin_directory / name, "-D", data_directory, *arguments]
            process = subprocess.run(command, user=user, cwd="/", capture_output=True)
            assert process.returncode == 0, process.stderr

        if user:
            shutil.chown(data_directory, user)
        run_command("initdb", "--auth=trust", "--username=crosscam", "--encoding=UTF8", "--no-locale", "--no-sync")
        run_command("pg_ctl", "-l", f"{data_directory}/log", "-o", f"-p {port} -h 127.0.0.1 -k '' -F", "start")
        try:
            yield f"postgresql://crosscam@127.0.0.1:{port}/"
        finally:
            run_command("pg_ctl", "-m", "immediate", "stop")


@contextmanager
def run_rtsp_server(port, video_paths, password=""):
    """Run mediamtx on loopback, and publish each video file in a loop at /<stem>.

    If `password` is set, readers must authenticate as the user `viewer`.
    """
    reader_credentials = f"user: viewer, pass: '{password}'" if password else "user: any"
    Path("mediamtx.yml").write_text(
        f"rtspAddress: 127.0.0.1:{port}\nrtspTransports: [tcp]\n"
        "rtmp: no\nhls: no\nwebrtc: no\nsrt: no\npaths: {all_others: }\n"
        "authInternalUsers:\n- {user: any, permissions: [{action: publish}]}\n"
        f"- {{{reader_credentials}, permissions: [{{action: read}}]}}\n"
    )
    stop_event = threading.Event()
    with run_process([require_executable("mediamtx"), "mediamtx.yml"], port, Path("mediamtx.log")):
        ready_barrier = threading.Barrier(len(video_paths) + 1)
        threads = [
            threading.Thread(target=_publish_video, args=(video_path, port, ready_barrier, stop_event))
            for video_path in video_paths
        ]
        for thread in threads:
            thread.start()
        try:
            ready_barrier.wait(30)
            yield
        finally:
            stop_event.set()
            for thread in threads:
                thread.join()


def _publish_video(video_path, port, ready_barrier, stop_event):
    url = f"rtsp://127.0.0.1:{port}/{video_path.stem}"
    with av.open(video_path) as source, av.open(url, "w", format="rtsp", options={"rtsp_transport": "tcp"}) as output:
        input_stream = source.streams.video[0]
        output_stream = output.add_stream_from_template(input_stream)
        output.start_encoding()
        ready_barrier.wait(30)
        start_time = time.monotonic()
        for loop_index in itertools.count():
            source.seek(0)
            for packet in source.demux(input_stream):
                if packet.dts is None:
                    continue
                packet.dts += loop_index * input_stream.duration
                packet.pts = packet.dts
                send_time = start_time + float(packet.dts * input_stream.time_base)
                if stop_event.wait(max(0, send_time - time.monotonic())):
                    return
                packet.stream = output_stream
                output.mux(packet)


def open_stalled_upload(client):
    """Return a socket that has sent the first half of a search request, with the host and API key of `client`."""
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=30)
    first_half = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n' + bytes(1000)
    headers = (
        f"POST /v1/search HTTP/1.1\r\nHost: {client.base_url.host}\r\n"
        f"Authorization: {client.headers['Authorization']}\r\n"
        f"Content-Type: multipart/form-data; boundary=b\r\nContent-Length: {2 * len(first_half)}\r\n\r\n"
    )
    connection.sendall(headers.encode() + first_half)
    return connection
