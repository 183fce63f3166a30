"""Rules on the source tree that ruff and import-linter do not check."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter

import grimp

from tests.support.processes import REPOSITORY_ROOT

PACKAGES = ("app", "detector", "gallery", "reid", "runtime", "tracking")
SOURCE_PATHS = [
    path for name in (*PACKAGES, "benchmarks", "client", "tests") for path in (REPOSITORY_ROOT / name).rglob("*.py")
]
MAX_MODULES_PER_DIRECTORY = 14
FORBIDDEN_IDENTIFIERS = {"one", "wanted", "folder"}
IDENTIFIER_FIELDS = ("id", "arg", "name", "asname", "attr")


def test_modules_have_no_import_cycle():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


def test_directories_hold_few_modules():
    module_counts = Counter(path.parent for path in SOURCE_PATHS)
    assert {directory: count for directory, count in module_counts.items() if count > MAX_MODULES_PER_DIRECTORY} == {}


def test_python_has_no_forbidden_identifier():
    violations = [
        f"{path}:{node.lineno}"
        for path in SOURCE_PATHS
        for node in ast.walk(ast.parse(path.read_bytes()))
        if any(getattr(node, field, None) in FORBIDDEN_IDENTIFIERS for field in IDENTIFIER_FIELDS)
        and not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load))  # such as SQLAlchemy's Result.one
    ]
    assert violations == []


def test_javascript_has_no_forbidden_identifier():
    names = "|".join(FORBIDDEN_IDENTIFIERS)
    declaration = re.compile(rf"\b(?:const|let|function) (?:{names})\b|\b(?:{names})\)? =>")
    assert [path for path in (REPOSITORY_ROOT / "app/web").rglob("*.js") if declaration.search(path.read_text())] == []


def test_importing_the_service_changes_no_environment_variable():
    """Only this project's modules are compared: libraries such as OpenCV set variables of their own."""
    script = """
import os, sys
writers = []
def record_writer(event, arguments):
    if event == "os.putenv":
        frame = sys._getframe(1)
        while frame.f_globals["__name__"] in ("os", "collections.abc", "_collections_abc"):
            frame = frame.f_back
        writers.append(frame.f_globals["__name__"])
sys.addaudithook(record_writer)
import app.cli.main, app.api.server, app.bootstrap
os.environ["SENTINEL"] = "1"
print(*writers)
"""
    writers = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "__main__" in writers
    assert [module for module in writers if module.partition(".")[0] in PACKAGES] == []
