"""A pytest plugin for the `gpu` marker, and a stub NVIDIA driver for machines without a GPU."""

import re
import subprocess
from pathlib import Path

import av
import pytest

from runtime.device import find_cuda_problem
from tests.support.processes import require_executable


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, instead of skipping, if there is no usable GPU")


def pytest_sessionstart(session):
    if session.config.getoption("--require-gpu") and (problem := find_cuda_problem()):
        pytest.exit(f"the GPU tests cannot run: {problem}", returncode=1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := find_cuda_problem()):
        pytest.skip(f"needs a GPU: {problem}")


@pytest.fixture(autouse=True)
def isolate_gpu_state(monkeypatch):
    """Start each test as a process that has not configured any GPU stage."""
    monkeypatch.setattr("runtime.backends.acceleration._statuses", {})
    monkeypatch.setattr("tracking.video.gpu_decoder._enabled", False)
    monkeypatch.setattr("gallery.index.gpu_replica._enabled", False)


def compile_stub_driver(directory):
    """Build libcuda.so.1 and libnvcuvid.so.1 in `directory`, with every function that PyAV's FFmpeg looks up."""
    function_names = set()
    for library in (Path(av.__file__).parents[1] / "av.libs").glob("libav[uc]*"):
        function_names.update(re.findall(rb"(?<=\0)cu(?:vid)?[A-Z]\w+(?=\0)", library.read_bytes()))
    if not function_names:
        pytest.skip("needs PyAV's Linux wheel")
    generated_source = directory / "generated.c"
    generated_source.write_bytes(
        b"".join(b"__attribute__((weak)) int %s(void) { return 0; }\n" % name for name in sorted(function_names))
    )
    sources = [Path(__file__).with_name("stub_driver.c"), generated_source]
    subprocess.run(
        [require_executable("cc"), "-shared", "-fPIC", "-o", directory / "libcuda.so.1", *sources], check=True
    )
    (directory / "libnvcuvid.so.1").symlink_to("libcuda.so.1")
    return directory
