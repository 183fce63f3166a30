"""Runs the pipeline on a Ray cluster; import it lazily, and only after `configure_environment` has run."""

from importlib.util import find_spec

from runtime.common.errors import MissingExtraError

if find_spec("ray") is None:
    raise MissingExtraError("a cluster", "ray")
