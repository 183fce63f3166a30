"""Resolve the arguments of `track` (video files, directories and URLs) into uniquely named cameras."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from natsort import natsorted

from runtime.common.errors import UserError
from runtime.common.redaction import redact_url
from tracking.video.file_source import (
    VIDEO_SUFFIXES,
    WarningCallback,
    check_video_file,
    ignore_warning,
    read_video_frames,
)
from tracking.video.frame import FrameGenerator
from tracking.video.rtsp_source import check_stream, read_stream_frames
from tracking.video.rtsp_url import is_url, normalize_camera_url
from tracking.video.writer import record_frames

log = logging.getLogger(__name__)

MAX_NAME_BYTES = 255 - len(".txt")
MAX_SUFFIX_LENGTH = 20
DEFAULT_RTSP_PORT = 554
MANIFEST_FILE_NAME = ".crosscam-results.json"  # marks an output directory, whose annotated videos are not a camera


@dataclass(frozen=True)
class Source:
    """The input of one camera: either consecutive video files or a stream."""

    camera: str
    video_paths: tuple[Path, ...] = ()
    url: str = field(default="", repr=False)
    frame_count: int = 0  # according to the files' headers; 0 if unknown
    recording_path: Path | None = None  # if set, the frames are also written to this video file

    def read_frames(
        self, start_time: float, on_gpu: bool = False, on_warning: WarningCallback = ignore_warning
    ) -> FrameGenerator:
        """`start_time` is the UTC time of a video file's first frame. Streams are timed by the clock instead."""
        if self.url:
            frames = read_stream_frames(self.camera, self.url, on_gpu)
        else:
            frames = read_video_frames(self.camera, self.video_paths, start_time, on_gpu, on_warning)
        return record_frames(frames, self.recording_path) if self.recording_path else frames


@dataclass(frozen=True)
class _Candidate:
    """A source whose camera name may still conflict with another's."""

    source: Source
    location: Path | str  # equal if the same source is given twice
    alternative_names: tuple[str, ...] = ()  # in order of preference; empty if the user chose the name


def find_sources(arguments: Sequence[str]) -> list[Source]:
    """Return a source for each video file, [NAME=]URL, video file in a directory, and subdirectory of video files.

    Raises UserError unless every argument delivers a frame.
    """
    candidates: list[_Candidate] = []
    for argument in arguments:
        path = Path(argument)
        if is_url(argument):
            candidates.append(_create_stream_candidate(argument))
        elif path.is_dir():
            candidates += _scan_directory(path)
        else:
            candidates.append(_create_file_candidate(path, {path: check_video_file(path)}))
    return _resolve_name_conflicts(candidates)


def _resolve_name_conflicts(candidates: Sequence[_Candidate]) -> list[Source]:
    groups = defaultdict(list)  # by case-folded name, since a file system may be case-insensitive
    for candidate in candidates:
        groups[candidate.source.camera.casefold()].append(candidate)
    used_names = set(groups)
    new_names: dict[_Candidate, str] = {}
    for group in groups.values():
        if len(group) == 1:
            continue
        name = group[0].source.camera
        renamable = [candidate for candidate in group if candidate.alternative_names]
        fixed_name_count = len(group) - len(renamable)
        has_duplicate = len({candidate.location for candidate in renamable}) < len(renamable)
        if fixed_name_count > 1 or has_duplicate:
            raise UserError(f"two sources would both be the camera '{name}'; give each once, or write NAME=URL")
        unique_names = _choose_unique_names(name, renamable, used_names)
        used_names.update(map(str.casefold, unique_names))
        new_names.update(zip(renamable, unique_names, strict=True))
    return [
        replace(candidate.source, camera=new_names.get(candidate, candidate.source.camera)) for candidate in candidates
    ]


def _choose_unique_names(base_name: str, candidates: Sequence[_Candidate], used_names: set[str]) -> Sequence[str]:
    """Return the first rank of alternative names that is unique for all `candidates`, or else numbered names."""
    for names in zip(*(candidate.alternative_names for candidate in candidates), strict=True):
        if len({name.casefold() for name in names} - used_names) == len(candidates):
            return names
    numbered_names = (_sanitize_name(base_name, f"-{number}") for number in count(1))
    unused_names = (name for name in numbered_names if name.casefold() not in used_names)
    return list(islice(unused_names, len(candidates)))


def _sanitize_name(stem: str, suffix: str = "") -> str:
    """Return `stem` + `suffix` as valid UTF-8, with `stem` truncated so that the result fits in MAX_NAME_BYTES."""
    stem = os.fsencode(stem).decode(errors="replace")
    suffix = os.fsencode(suffix[:MAX_SUFFIX_LENGTH]).decode(errors="replace")
    max_stem_bytes = MAX_NAME_BYTES - len(suffix.encode())
    return stem.encode()[:max_stem_bytes].decode(errors="ignore") + suffix


def _create_stream_candidate(argument: str) -> _Candidate:
    explicit_name, raw_url = re.findall(r"(?s)(?:([^/:=]+)=)?(.+)", argument)[0]
    url = normalize_camera_url(raw_url)
    check_stream(url)
    if explicit_name:
        return _Candidate(Source(_sanitize_name(explicit_name), url=url), url)
    parts = urlsplit(redact_url(url))
    name = _sanitize_name(PurePosixPath(parts.path).stem.replace("*", "") or str(parts.hostname))
    name_with_host = _sanitize_name(f"{parts.hostname}-{name}")
    name_with_port = _sanitize_name(f"{parts.hostname}-{parts.port or DEFAULT_RTSP_PORT}-{name}")
    return _Candidate(Source(name, url=url), url, (name_with_host, name_with_port))


def _create_file_candidate(path: Path, frame_counts: Mapping[Path, int]) -> _Candidate:
    """`path` is a video file or a directory. `frame_counts` has the header's frame count for each of its files."""
    stem = path.name if path.is_dir() else path.stem
    format_suffix = "" if path.is_dir() else path.suffix.replace(".", "-")
    frame_count = sum(frame_counts.values()) if all(frame_counts.values()) else 0
    source = Source(_sanitize_name(stem), tuple(frame_counts), frame_count=frame_count)
    parent = path.parent.resolve()
    alternative_names = (_sanitize_name(f"{parent.name}-{stem}"), _sanitize_name(stem, format_suffix))
    return _Candidate(source, parent / path.name, alternative_names)


def _scan_directory(directory: Path) -> list[_Candidate]:
    """Skip unreadable video files with a warning, since a recorder's last file is often incomplete."""
    video_paths_by_camera = {path: [path] for path in _list_video_files(directory)}
    for path in _list_visible_entries(directory):
        if path.is_dir() and not (path / MANIFEST_FILE_NAME).exists():
            video_paths_by_camera[path] = _list_video_files(path)

    candidates = []
    errors = []
    for camera_path, video_paths in video_paths_by_camera.items():
        frame_counts = {}
        for video_path in video_paths:
            try:
                frame_counts[video_path] = check_video_file(video_path)
            except UserError as error:
                errors.append(error)
        if frame_counts:
            candidates.append(_create_file_candidate(camera_path, frame_counts))
    if not candidates:
        raise errors[0] if errors else UserError(f"{directory} contains no video files ({' '.join(VIDEO_SUFFIXES)})")
    for file_error in errors:
        log.warning("Skipped: %s", file_error)
    return candidates


def _list_visible_entries(directory: Path) -> list[Path]:
    return natsorted(path for path in directory.iterdir() if not path.name.startswith("."))


def _list_video_files(directory: Path) -> list[Path]:
    entries = _list_visible_entries(directory)
    return [path for path in entries if path.suffix.lower() in VIDEO_SUFFIXES and path.is_file()]
