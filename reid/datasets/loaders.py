"""Readers for re-identification data sets in the layouts in which they are distributed."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from reid.datasets.cuhk03 import unpack_cuhk03
from runtime.common.errors import UserError
from runtime.common.images import list_images
from runtime.training.config import RecipeSection

Split = Literal["train", "query", "gallery"]
MARKET_DIRECTORY_NAMES = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
CAMERA_NUMBER_PATTERN = re.compile(r"(?:^|[ _-])c(?:am|amera)?[ _-]?0*(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Sample:
    """The image file of a crop, with its person and camera labels."""

    path: Path
    person: str
    camera: str


class ReidDatasetConfig(RecipeSection):
    """A directory of person crops."""

    layout: str  # a key of LAYOUTS
    directory: Annotated[Path, Field(alias="folder")]
    # `first` and `second` select the people at even and odd indices, in sorted order.
    subset: Annotated[Literal["both", "first", "second"], Field(alias="half")] = "both"
    # The weight of this data set's people in training, relative to those of other data sets.
    sampling_weight: Annotated[float, Field(alias="odds")] = 1


def _find_entry(directory: Path, *names: str) -> Path:
    """Return the first of `names` in `directory` or in a subdirectory, since archives often add a top-level one."""
    for pattern in (*names, *(f"*/{name}" for name in names)):
        paths = sorted(directory.glob(pattern))
        if len(paths) > 1:
            raise UserError(f"{directory} contains both {paths[0]} and {paths[1]}; give the directory of either")
        if paths:
            return paths[0]
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory")
    raise UserError(f"{directory} has no {' or '.join(names)}")


def _match_file_names(directory: Path, pattern: str) -> Iterator[tuple[Path, re.Match[str]]]:
    """Yield each image in `directory` with the match of `pattern` at the start of its file name."""
    for path in list_images(directory):
        match = re.match(pattern, path.name)
        if not match:
            raise UserError(f"{path} is not named as the layout requires: expected the pattern {pattern}")
        yield path, match


def _read_market1501(directory: Path, split: Split) -> list[Sample]:
    """Person -1 marks junk images, which are omitted. Person 0 marks the gallery's distractors."""
    split_directory = _find_entry(directory, MARKET_DIRECTORY_NAMES[split])
    samples = []
    for path, match in _match_file_names(split_directory, r"(-?\d+)_c(\d+)"):
        person_id = int(match[1])
        if person_id >= 0:
            samples.append(Sample(path, person=str(person_id), camera=match[2]))
    return samples


def _read_msmt17(directory: Path, split: Split) -> list[Sample]:
    list_path = _find_entry(directory, f"list_{split}.txt")
    partition = "train" if split == "train" else "test"
    image_directory = _find_entry(list_path.parent, partition, f"mask_{partition}_v2")
    samples = []
    for line in filter(str.strip, list_path.read_text("utf-8-sig").splitlines()):
        match = re.fullmatch(r"(?P<path>\d+/\d+_\d+_(?P<camera>\d+)_\S+) (?P<person>\d+)", line.strip())
        if not match:
            raise UserError(f"{list_path}: expected an image path and a person id in MSMT17's format, got '{line}'")
        samples.append(Sample(image_directory / match["path"], match["person"], match["camera"]))
    return samples


def _split_by_camera(samples: list[Sample], split: Split) -> list[Sample]:
    """Split a data set without official splits: `train` is all, `query` the first camera and `gallery` the rest."""
    if split == "train":
        return samples
    query_camera = min(sample.camera for sample in samples)
    if split == "query":
        return [sample for sample in samples if sample.camera == query_camera]
    return [sample for sample in samples if sample.camera != query_camera]


def _read_cuhk01(directory: Path, split: Split) -> list[Sample]:
    """Each person has the images 1 and 2 from the first camera, and 3 and 4 from the second."""
    samples = []
    for path, match in _match_file_names(_find_entry(directory, "campus"), r"(\d{4})(\d{3})\."):
        camera_index = (int(match[2]) - 1) // 2
        samples.append(Sample(path, person=match[1], camera=str(camera_index)))
    return _split_by_camera(samples, split)


def _read_viper(directory: Path, split: Split) -> list[Sample]:
    samples = [
        Sample(path, person=match[1], camera=path.parent.name)
        for camera in ("cam_a", "cam_b")
        for path, match in _match_file_names(_find_entry(directory, camera), r"(\d+)_")
    ]
    return _split_by_camera(samples, split)


def _read_cuhk02(directory: Path, split: Split) -> list[Sample]:
    """As in torchreid, four camera pairs are the training set and the fifth is the test set."""
    camera_pairs = ("P1", "P2", "P3", "P4") if split == "train" else ("P5",)
    samples = [
        Sample(path, person=f"{pair}/{match[1]}", camera=pair + path.parent.name)
        for pair in camera_pairs
        for path, match in _match_file_names(_find_entry(directory, pair), r"(\d+)_")
    ]
    return _split_by_camera(samples, split)


def _read_cuhk03(box_type: str, directory: Path, split: Split) -> list[Sample]:
    """Read the 767/700 protocol from CUHK03-NP's directories, or from the original .mat file and the protocol file."""
    if any(directory.rglob("cuhk-03.mat")):
        protocol_path = _find_entry(directory, f"cuhk03_new_protocol_config_{box_type}.mat")
        archive_path = _find_entry(directory, "cuhk-03.mat")
        directory = unpack_cuhk03(archive_path, protocol_path, box_type, MARKET_DIRECTORY_NAMES)
    elif directory.name != box_type:
        directory = _find_entry(directory, box_type)
    return _read_market1501(directory, split)


def _read_person_directories(directory: Path, split: Split) -> list[Sample]:
    """Read a directory per person. The camera is a subdirectory, or else a part of the file name such as c2 or cam2.

    The first image of each person and camera is a query, and the gallery is all images.
    """
    samples = []
    for path in list_images(directory):
        person, *remaining_parts = path.relative_to(directory).parts
        if not remaining_parts:
            raise UserError(f"{path} is not inside a person's directory")
        if len(remaining_parts) > 1:
            camera = remaining_parts[0]
        else:
            match = CAMERA_NUMBER_PATTERN.search(path.stem)
            camera = match[1] if match else ""
        samples.append(Sample(path, person, camera))
    if split != "query":
        return samples
    first_samples = {(sample.person, sample.camera): sample for sample in reversed(samples)}
    return list(reversed(first_samples.values()))


def _read_unlabeled(directory: Path, split: Split) -> list[Sample]:
    """Read crops without identities, for distillation. Each crop counts as a distinct person."""
    return [Sample(path, person=str(path), camera="") for path in list_images(directory)]


LAYOUTS: dict[str, Callable[[Path, Split], list[Sample]]] = {
    "market1501": _read_market1501,
    "dukemtmc": _read_market1501,
    "msmt17": _read_msmt17,
    "cuhk01": _read_cuhk01,
    "cuhk02": _read_cuhk02,
    "cuhk03-labelled": partial(_read_cuhk03, "labeled"),
    "cuhk03-detected": partial(_read_cuhk03, "detected"),
    "viper": _read_viper,
    "folders": _read_person_directories,
    "unlabeled": _read_unlabeled,
}


def read_split(dataset: ReidDatasetConfig, split: Split) -> list[Sample]:
    """Return the samples of `split` whose person is in `dataset.subset`. The images are not decoded."""
    if dataset.layout not in LAYOUTS:
        raise UserError(f"unknown layout '{dataset.layout}'; the layouts are {', '.join(LAYOUTS)}")
    read_layout = LAYOUTS[dataset.layout]
    samples = read_layout(dataset.directory, split)
    if dataset.subset == "both":
        return samples
    # The queries are divided by the gallery's people, so that both splits select the same people.
    reference_samples = samples if split == "train" else read_layout(dataset.directory, "gallery")
    people = sorted({sample.person for sample in reference_samples})
    start = 0 if dataset.subset == "first" else 1
    selected_people = set(people[start::2])
    return [sample for sample in samples if sample.person in selected_people]


def list_matchable_people(queries: list[Sample], gallery: list[Sample]) -> list[str]:
    """Return the sorted labels of the people who have a query and a gallery image from different cameras."""
    cameras_by_person = defaultdict(set)
    for sample in gallery:
        cameras_by_person[sample.person].add(sample.camera)
    return sorted({query.person for query in queries if cameras_by_person[query.person] - {query.camera}})


def read_test_splits(dataset: ReidDatasetConfig) -> tuple[list[Sample], list[Sample]]:
    """Return the queries and the gallery. Raise UserError if CMC and mAP are undefined for them."""
    queries = read_split(dataset, "query")
    gallery = read_split(dataset, "gallery")
    if len({sample.person for sample in gallery}) < 2:
        raise UserError(f"{dataset.directory} cannot be scored: its gallery contains fewer than two people")
    if not list_matchable_people(queries, gallery):
        raise UserError(
            f"{dataset.directory} cannot be scored: no person has images from two cameras. In the layout `folders`, "
            "put each camera's images in a subdirectory of the person's, or start their names with c1_, c2_ and so on"
        )
    return queries, gallery
