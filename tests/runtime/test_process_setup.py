"""Process-wide settings are applied explicitly, never by an import."""

import gc
import subprocess
import sys

import pytest

from runtime.process_setup import LIBRARY_ENVIRONMENT, suspend_garbage_collection

IMPORT_SCRIPT = """
import os
import sys

for name in sys.argv[1:]:
    os.environ.pop(name, None)
initial_environment = dict(os.environ)

import runtime.common.types
import runtime.model_resolver
from runtime.process_setup import configure_environment

assert dict(os.environ) == initial_environment
assert not {"cv2", "PIL"} & sys.modules.keys()

import runtime.backends.loader

assert not {"torch", "openvino", "onnxruntime"} & sys.modules.keys()
assert not set(sys.argv[1:]) & os.environ.keys()

configure_environment()
print(os.environ["ORT_DISABLE_TELEMETRY"], os.environ["RAY_USAGE_STATS_ENABLED"], os.environ["RAY_AUTH_MODE"])
"""


def test_imports_have_no_side_effects_until_the_environment_is_configured():
    command = [sys.executable, "-c", IMPORT_SCRIPT, "YOLO_CONFIG_DIR", *LIBRARY_ENVIRONMENT]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.split() == ["1", "0", "token"]


def test_garbage_collection_resumes_after_failed_import():
    def import_missing_module():
        with suspend_garbage_collection():
            assert not gc.isenabled()
            raise ImportError

    with pytest.raises(ImportError):
        import_missing_module()
    assert gc.isenabled()
