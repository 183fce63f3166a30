"""The wheels, the Compose file, the container scripts, and the side effects of dependencies."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from app.demo_data import DEMO_CAMERAS
from app.log_config import PACKAGES
from app.settings import load_settings
from tests.e2e.helpers import find_best_match
from tests.support.processes import (
    API_KEY,
    CROSSCAM_EXECUTABLE,
    REPOSITORY_ROOT,
    find_free_port,
    require_executable,
    run_crosscam,
    run_process,
    run_service,
)
from tracking.video.rtsp_source import read_stream_frames

# A sitecustomize module. It hides the editable install and the extras, and logs every DNS lookup and connection.
SITECUSTOMIZE_SOURCE = """
import os, sys
sys.path[:] = [path for path in sys.path if not os.path.exists(os.path.join(path, "pyproject.toml"))]
sys.modules.update(ultralytics=None, onnxruntime=None, ray=None)
def log_network_event(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print(event, arguments, file=open("network.log", "a"))
sys.addaudithook(log_network_event)
"""
CLIENT_DIRECTORY = REPOSITORY_ROOT / "client"


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """A directory in which the service's wheel is installed, without its dependencies."""
    wheel_directory = tmp_path_factory.mktemp("wheels")
    directory = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", wheel_directory, REPOSITORY_ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", directory, *wheel_directory.iterdir()], check=True)
    (directory / "sitecustomize.py").write_text(SITECUSTOMIZE_SOURCE)
    return directory


def list_package_files(package_directory):
    paths = (path for path in package_directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package_directory) for path in paths}


@pytest.mark.parametrize(
    "package_directory",
    [*(REPOSITORY_ROOT / name for name in PACKAGES), CLIENT_DIRECTORY / "crosscam_client"],
    ids=os.path.basename,
)
def test_wheel_contains_every_package_file(site_directory, package_directory):
    source_files = list_package_files(package_directory)
    assert source_files
    assert source_files - list_package_files(site_directory / package_directory.name) == set()


def test_wheel_runs_without_the_checkout_extras_or_network(site_directory, video_directory, jpeg_images):
    environment = {"PYTHONPATH": str(site_directory)}
    options = {"executable": site_directory / "bin/crosscam", **environment}

    # Only the checkout has the package `tests`, so importing it must fail.
    script = "import crosscam_client; print(crosscam_client.__file__); import tests.support"
    probe = run_crosscam("-c", script, executable=sys.executable, **environment)
    assert Path(probe.stdout.strip()).is_relative_to(site_directory)
    assert "ModuleNotFoundError: No module named 'tests" in probe.stderr

    process = run_crosscam("track", video_directory, "--out", "out", "--data", "data", "--json", **options)
    assert json.loads(process.stdout)["identities"] == 2
    assert "pip install '.[demo]'" in run_crosscam("demo", **options).stderr
    assert (
        "pip install '.[ray]'"
        in run_crosscam("track", video_directory, "--out", "out", "--ray", "local", **options).stderr
    )
    with run_service("serve", "--data", "data", **options) as (_, client):
        assert find_best_match(client, jpeg_images["light"])["confident"]
        assert not Path("network.log").exists()

        # The CLI searches through the bundled client, whose only connection is to the service.
        Path("query.jpg").write_bytes(jpeg_images["light"])
        connection_settings = {"CROSSCAM_URL": str(client.base_url), "CROSSCAM_API_KEY": API_KEY}
        process = run_crosscam("search", "query.jpg", "--json", **options, **connection_settings)
        assert process.returncode == 0, process.stderr
        assert json.loads(process.stdout)["people"][0]["matches"][0]["confident"]
    service_address = f"'127.0.0.1', {client.base_url.port}"
    assert [line for line in Path("network.log").read_text().splitlines() if service_address not in line] == []


def test_service_requires_the_dependencies_of_the_bundled_client():
    assert read_dependencies(CLIENT_DIRECTORY).items() <= read_dependencies(REPOSITORY_ROOT).items()


def read_dependencies(project_directory):
    """Return the version specifiers in the project's pyproject.toml, by package name."""
    dependencies = tomllib.loads((project_directory / "pyproject.toml").read_text())["project"]["dependencies"]
    return {requirement.name: requirement.specifier for requirement in map(Requirement, dependencies)}


def load_compose_services(*profiles, **environment):
    """Return the services that Compose resolves for `profiles`, with only the variables in `environment` set."""
    command = [
        require_executable("docker-compose"),
        "--file",
        REPOSITORY_ROOT / "docker-compose.yml",
        "--env-file",
        os.devnull,
    ]
    command += [*(f"--profile={name}" for name in profiles), "config", "--format", "json"]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)["services"]


def test_compose_file_is_valid_and_publishes_on_loopback_only():
    (container,) = load_compose_services().values()
    assert Path(container["build"]["context"], container["build"]["dockerfile"]).is_file()
    assert [port["host_ip"] for port in container["ports"]] == ["127.0.0.1"]
    assert [volume["target"] for volume in container["volumes"]] == ["/data"]


@pytest.mark.parametrize(
    ("profile", "added_services"),
    [
        ("gpu", {"gpu"}),
        ("cluster", {"cluster", "postgres", "ray-head", "ray-worker"}),
        ("cluster-gpu", {"cluster", "postgres", "ray-head", "ray-gpu-worker"}),
        ("samples", {"samples"}),
    ],
)
def test_each_profile_is_valid(profile, added_services):
    assert set(load_compose_services(profile)) == {"crosscam", *added_services}


def test_combined_profiles_have_safe_non_conflicting_defaults(monkeypatch):
    services = load_compose_services("*")
    ports = [port for container in services.values() for port in container.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert sorted(port["published"] for port in ports) == ["8000", "8001", "8002"]
    volumes = [volume["source"] for container in services.values() for volume in container.get("volumes", [])]
    assert len(set(volumes)) == len(volumes)
    dockerfile = (REPOSITORY_ROOT / "docker/Dockerfile").read_text()
    stages = dict(re.findall(r"(?ms)^FROM \S+ AS (\S+)$(.*?)(?=^FROM|\Z)", dockerfile))
    for name, container in services.items():
        environment = container.get("environment", {})
        assert (container["restart"], container["logging"]["options"]["max-size"]) == ("unless-stopped", "20m")
        assert not [key for key, value in environment.items() if value and re.search("KEY|TOKEN|PASSWORD", key)]
        if "build" in container:
            assert re.search(r"(?m)^USER (crosscam|10001)$", stages[container["build"]["target"]])
        if "gpu" in name:
            assert container["build"]["target"] == "cuda"
            assert "video" in container["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"]
        with monkeypatch.context() as patch:
            for key, value in environment.items():
                patch.setenv(key, value)
            settings = load_settings(None)
            assert bool(settings.ray) == (name == "cluster")
            assert settings.allow_plain_http == ("ports" in container)  # Required to bind to 0.0.0.0.


def test_cluster_services_share_the_configured_secrets():
    services = load_compose_services("cluster", RAY_AUTH_TOKEN="token", POSTGRES_PASSWORD="p@ss/word")
    environment = {name: container["environment"] for name, container in services.items()}
    assert {environment[name]["RAY_AUTH_TOKEN"] for name in ("cluster", "ray-head", "ray-worker")} == {"token"}
    assert environment["cluster"]["PGPASSWORD"] == environment["postgres"]["POSTGRES_PASSWORD"] == "p@ss/word"


@pytest.mark.parametrize("use_tls", [False, True])
def test_health_check_succeeds_only_while_the_service_runs(use_tls):
    port = find_free_port()
    tls_options = ["--tls-cert", "cert.pem", "--tls-key", "key.pem"] if use_tls else []
    openssl_arguments = "req -x509 -newkey rsa:2048 -nodes -subj /CN=site -keyout key.pem -out cert.pem"
    subprocess.run([require_executable("openssl"), *openssl_arguments.split()], check=True, capture_output=True)

    def run_health_check():
        return run_crosscam(
            REPOSITORY_ROOT / "docker/health.py", executable=sys.executable, CROSSCAM_PORT=str(port)
        ).returncode

    with run_process([CROSSCAM_EXECUTABLE, "serve", "--port", port, *tls_options], port, Path("service.log")):
        assert run_health_check() == 0
    assert run_health_check() == 1


def test_sample_cameras_stream_in_real_time():
    subprocess.run([sys.executable, REPOSITORY_ROOT / "docker/clips.py", "."], check=True)
    port = find_free_port()
    command = [require_executable("mediamtx"), REPOSITORY_ROOT / "docker/mediamtx.yml"]
    with run_process(command, port, Path("mediamtx.log"), MTX_RTSPADDRESS=f"127.0.0.1:{port}"):
        for name in DEMO_CAMERAS:
            frames = list(
                islice(read_stream_frames(name, f"rtsp://127.0.0.1:{port}/{name}"), 25, 36)
            )  # Skips the initial burst.
            assert frames[-1].time - frames[0].time == pytest.approx(1, abs=0.3)


def test_importing_ultralytics_writes_no_user_configuration(tmp_path):
    environment = {"HOME": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path / ".config"), "YOLO_CONFIG_DIR": ""}
    script = "from runtime.process_setup import configure_environment; configure_environment(); import ultralytics"
    process = run_crosscam("-c", script, executable=sys.executable, **environment)
    assert process.returncode == 0, process.stderr
    assert not list(tmp_path.glob(".config/Ultralytics/*"))


def test_dependencies_exclude_the_telemetry_release_that_ignores_the_opt_out():
    specifiers = read_dependencies(REPOSITORY_ROOT)
    assert "2025.2.0" not in specifiers["openvino-telemetry"]
    assert version("openvino-telemetry") in specifiers["openvino-telemetry"]
