"""Run commands in the test process, which saves the seconds that a new process spends importing PyTorch."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from threadpoolctl import threadpool_limits
from typer.testing import CliRunner

from app.cli.main import cli
from runtime.process_setup import configure_allocator


@pytest.fixture(autouse=True)
def single_compute_thread():
    """Limit PyTorch and BLAS to a single thread, for the tests of a directory whose conftest.py imports this.

    Their thread pools busy-wait, so small operations are many times slower when parallel tests occupy the other cores.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with threadpool_limits(1, "blas"):
        yield
    torch.set_num_threads(thread_count)


@pytest.fixture(autouse=True)
def retained_heap():
    """Keep up to 1 GiB of free heap, so that a network's activations cause no page faults after its first run."""
    configure_allocator(retained_bytes=2**30)
    yield
    configure_allocator()


def invoke_cli(*arguments):
    """Run `crosscam ARGUMENTS` and return its standard output. A UserError propagates to the caller."""
    result = CliRunner().invoke(cli, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_module(module_name, *arguments):
    """Run `python -m MODULE_NAME ARGUMENTS`."""
    sys_argv = [module_name, *map(str, arguments)]
    imported_module = sys.modules.pop(module_name, None)  # runpy warns about a module that is already imported
    try:
        with mock.patch.object(sys, "argv", sys_argv):
            runpy.run_module(module_name, run_name="__main__")
    finally:
        if imported_module:
            sys.modules[module_name] = imported_module


def write_recipe(**keys):
    """Write a training recipe with `keys` over minimal defaults into the working directory, and return its path."""
    defaults = {"out": "run", "steps": 1, "checks": 1, "muon_rate": 0.005, "adamw_rate": "1e-3"}
    path = Path("recipe.yaml")
    path.write_text(yaml.dump(defaults | keys))
    return path
