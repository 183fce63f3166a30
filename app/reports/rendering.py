"""Render sightings as self-contained HTML and as CSV."""

import csv
import io
import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import jinja2
import sqlalchemy as sa

from app.timestamps import format_time
from gallery.records import Identity, Sighting
from gallery.repositories.people import crops

MAX_THUMBNAIL_COUNT = 6
CSV_COLUMNS = ("identity_id", "name", "sighting_id", "camera", "start", "end", "origin", "score")


class Thumbnail(NamedTuple):
    source: str
    base64_jpeg: str


class IdentitySection(NamedTuple):
    identity_id: int
    name: str | None
    sightings: Sequence[Sighting]
    thumbnails: Sequence[Thumbnail]


def render_tracking_report(
    connection: sa.Connection, time_ranges: Mapping[str, Sequence[float]], sightings: Sequence[Sighting]
) -> str:
    """Return an HTML report of every identity in `sightings`, with times relative to the first frame.

    `time_ranges` contains each camera's first and last frame time, or nothing for a camera without frames.
    """
    timestamps = [timestamp for time_range in time_ranges.values() for timestamp in time_range] or [0]
    start_time = min(timestamps)
    sightings_by_identity = defaultdict(list)
    for sighting in sorted(sightings, key=lambda sighting: sighting.start):
        sightings_by_identity[sighting.identity_id].append(sighting)
    sections = [
        IdentitySection(identity_id, group[0].name, group, _load_thumbnails(connection, group))
        for identity_id, group in sightings_by_identity.items()
    ]

    def format_elapsed_time(timestamp: float) -> str:
        return str(timedelta(seconds=round(timestamp - start_time)))

    return _render_template(sections, list(time_ranges), timestamps, format_elapsed_time)


def render_identity_report(connection: sa.Connection, identity: Identity, sightings: Sequence[Sighting]) -> str:
    """Return an HTML report of `identity`, with times in UTC."""
    thumbnails = []
    if enrollment_images := crops.list_enrollment_images(connection, identity.id):
        latest_crop_id, *_ = enrollment_images[-1]
        thumbnails.append(Thumbnail("an enrollment image", _load_base64_jpeg(connection, latest_crop_id)))
    thumbnails += _load_thumbnails(connection, sightings)
    section = IdentitySection(identity.id, identity.name, sightings, thumbnails[:MAX_THUMBNAIL_COUNT])
    timestamps = [timestamp for sighting in sightings for timestamp in (sighting.start, sighting.end)]
    cameras = sorted({sighting.camera for sighting in sightings})
    return _render_template(
        [section], cameras, timestamps or [identity.created], _format_utc_time, is_single_identity=True
    )


def render_csv(identity: Identity, sightings: Sequence[Sighting]) -> str:
    output = io.StringIO()
    output.write("\ufeff")  # Without a byte order mark, spreadsheets misread names that are not ASCII.
    writer = csv.writer(output)
    writer.writerow(CSV_COLUMNS)
    name = _escape_formulas(identity.name or "")
    for sighting in sightings:
        camera = _escape_formulas(sighting.camera)
        start = format_time(sighting.start)
        end = format_time(sighting.end)
        writer.writerow([identity.id, name, sighting.id, camera, start, end, sighting.origin, sighting.score])
    return output.getvalue()


def _escape_formulas(text: str) -> str:
    """Prefix an apostrophe to anything that a spreadsheet would evaluate, also where a semicolon starts a new cell."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", text)


def _format_utc_time(timestamp: float) -> str:
    whole_seconds, _, _ = format_time(timestamp).partition(".")
    return f"{whole_seconds.replace('T', ' ')} UTC"


def _load_base64_jpeg(connection: sa.Connection, crop_id: int) -> str:
    return b64encode(crops.get_crop_jpeg(connection, crop_id)).decode()


def _load_thumbnails(connection: sa.Connection, sightings: Sequence[Sighting]) -> list[Thumbnail]:
    """Return the last crop of each of the MAX_THUMBNAIL_COUNT sightings with the highest weight."""
    best_sightings = sorted(sightings, key=lambda sighting: -sighting.weight)[:MAX_THUMBNAIL_COUNT]
    crop_ids = crops.get_crop_ids_by_sighting(connection, [sighting.id for sighting in best_sightings])
    return [
        Thumbnail(sighting.camera, _load_base64_jpeg(connection, crop_ids[sighting.id][-1]))
        for sighting in best_sightings
    ]


def _render_template(
    sections: Sequence[IdentitySection],
    cameras: Sequence[str],
    timestamps: Sequence[float],
    time_formatter: Callable[[float], str],
    is_single_identity: bool = False,
) -> str:
    """The timeline spans `timestamps`, and at least a second."""
    start_time = min(timestamps)
    duration_seconds = max(max(timestamps) - start_time, 1)
    environment = jinja2.Environment(loader=jinja2.PackageLoader("app.reports"), autoescape=True, trim_blocks=True)
    environment.filters["format_time"] = time_formatter
    environment.filters["to_percentage"] = lambda seconds: f"{100 * seconds / duration_seconds:.2f}%"
    return environment.get_template("report.html").render(
        sections=sections,
        cameras=cameras,
        start_time=start_time,
        iso_start_time=format_time(start_time),
        end_time=start_time + duration_seconds,
        is_single_identity=is_single_identity,
    )
