"""Logging to standard error, as text or as JSON lines."""

import logging
from typing import Literal

LogFormat = Literal["text", "json"]
PACKAGES = ("app", "detector", "gallery", "reid", "runtime", "tracking")


def configure_logging(log_format: LogFormat = "text") -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    for package in PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    if log_format == "json":
        from pythonjsonlogger.json import JsonFormatter

        renamed_fields = {"levelname": "level", "name": "logger"}
        formatter = JsonFormatter(["levelname", "name", "message"], rename_fields=renamed_fields, timestamp="time")
        logging.captureWarnings(True)
        logging.root.handlers[0].setFormatter(formatter)
