"""Each layout, on a small directory tree with the structure in which the data set is distributed."""

from itertools import product
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from reid.datasets.loaders import ReidDatasetConfig, read_split, read_test_splits
from runtime.common.errors import UserError
from runtime.common.images import read_image

DATASET_DIRECTORY = Path("dataset")


def create_files(*relative_paths):
    for relative_path in relative_paths:
        path = DATASET_DIRECTORY / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def make_config(layout, subset="both"):
    return ReidDatasetConfig(layout=layout, directory=DATASET_DIRECTORY, subset=subset)


def get_people(samples):
    return {sample.person for sample in samples}


def count_split_contents(layout):
    """Return the numbers of images, people and cameras of the training split, the queries and the gallery."""
    dataset = make_config(layout)
    splits = (read_split(dataset, "train"), *read_test_splits(dataset))
    assert all(sample.path.exists() for samples in splits for sample in samples)
    return [(len(samples), len(get_people(samples)), len({sample.camera for sample in samples})) for samples in splits]


@pytest.mark.parametrize(
    ("layout", "root", "name_format"),
    [
        ("market1501", "Market-1501-v15.09.15", "{:04}_c{}s1_000151_01.jpg.jpg"),
        ("dukemtmc", ".", "{:04}_c{}_f0046985.jpg"),
        ("cuhk03-labelled", "cuhk03-np/labeled", "{:04}_c{}_1.png"),
        ("cuhk03-detected", "detected", "{:04}_c{}_1.png"),
    ],
)
def test_market_style_layout_omits_junk_and_other_files(layout, root, name_format):
    labels_by_directory = {
        "bounding_box_train": [(2, 1), (2, 2), (7, 1)],
        "query": [(1, 1)],
        "bounding_box_test": [(1, 2), (3, 1), (-1, 1)],
    }
    for directory, labels in labels_by_directory.items():
        create_files(f"{root}/{directory}/Thumbs.db")
        create_files(*(f"{root}/{directory}/{name_format.format(person, camera)}" for person, camera in labels))
    assert count_split_contents(layout) == [(3, 2, 2), (1, 1, 1), (2, 2, 2)]


@pytest.mark.parametrize("directory_format", ["{}", "mask_{}_v2"])
def test_msmt17_reads_list_files(directory_format):
    labels_by_split = {"train": [(0, 1), (0, 14), (1, 1)], "query": [(0, 5)], "gallery": [(0, 7), (1, 7)]}
    for split, labels in labels_by_split.items():
        directory = directory_format.format("train" if split == "train" else "test")
        lines = []
        for person, camera in labels:
            relative_path = f"{person:04}/{person:04}_000_{camera:02}_0303morning_0015_0.jpg"
            create_files(f"MSMT17/{directory}/{relative_path}")
            lines.append(f"{relative_path} {person}\r\n")
        (DATASET_DIRECTORY / f"MSMT17/list_{split}.txt").write_text("".join(lines))
    assert count_split_contents("msmt17") == [(3, 2, 2), (1, 1, 1), (2, 2, 1)]


def create_cuhk01_files():
    create_files(*(f"campus/{person:04}{number:03}.png" for person, number in product(range(1, 6), range(1, 5))))


def test_cuhk01_splits_by_camera():
    create_cuhk01_files()
    assert count_split_contents("cuhk01") == [(20, 5, 2), (10, 5, 1), (10, 5, 1)]


def test_subsets_select_alternate_people():
    create_cuhk01_files()
    training_samples = read_split(make_config("cuhk01", subset="first"), "train")
    queries, gallery = read_test_splits(make_config("cuhk01", subset="second"))
    assert get_people(training_samples) == {"0001", "0003", "0005"}
    assert get_people(queries) == get_people(gallery) == {"0002", "0004"}


def test_cuhk02_distinguishes_people_of_different_camera_pairs():
    for pair, camera, person in product("12345", "12", "12"):
        create_files(f"Dataset/P{pair}/cam{camera}/00{person}_0000{camera}.png")
    assert count_split_contents("cuhk02") == [(16, 8, 8), (2, 2, 1), (2, 2, 1)]


def test_viper_splits_by_camera():
    for (camera, angle), person in product((("a", 45), ("b", 180)), "012"):
        create_files(f"VIPeR/cam_{camera}/00{person}_{angle}.bmp")
    assert count_split_contents("viper") == [(6, 3, 2), (3, 3, 1), (3, 3, 1)]


def test_cuhk03_is_unpacked_from_matlab_file():
    (DATASET_DIRECTORY / "cuhk03_release").mkdir(parents=True)
    with h5py.File(DATASET_DIRECTORY / "cuhk03_release/cuhk-03.mat", "w") as archive:
        pair_references = archive.create_dataset("detected", (1, 2), h5py.ref_dtype)
        for pair in range(2):
            image_references = archive.create_dataset(f"pair{pair}", (10, 2), h5py.ref_dtype)
            for index, person in np.ndindex(10, 2):
                image = np.full((3, 4, 9), 100 * pair + 10 * person + index, np.uint8)
                image_references[index, person] = archive.create_dataset(f"{pair}-{index}-{person}", data=image).ref
            pair_references[0, pair] = image_references.ref
    stems = ["1_001_1_01", "1_001_2_06", "2_001_1_02", "2_002_1_03", "2_002_2_07", "1_002_2_10"]
    file_names = np.array([f"{stem}.png" for stem in stems], object)
    protocol = {"train_idx": [1, 2, 3], "query_idx": [4], "gallery_idx": [5, 6], "filelist": file_names}
    savemat(DATASET_DIRECTORY / "cuhk03_new_protocol_config_detected.mat", protocol)
    assert count_split_contents("cuhk03-detected") == [(3, 2, 2), (1, 1, 1), (2, 2, 1)]
    (query,) = read_split(make_config("cuhk03-detected"), "query")
    assert np.array_equal(read_image(query.path), np.full((9, 4, 3), 112))


def test_person_directories_take_camera_from_subdirectory_or_file_name():
    create_files("Ann Lee/c1_a.jpg", "Ann Lee/c01_b.JPG", "Ann Lee/shot Cam-2.png")
    create_files("Bo/door/a.jpg", "Bo/hall/a.jpg", ".DS_Store")
    assert count_split_contents("folders") == [(5, 2, 4), (4, 2, 4), (5, 2, 4)]


@pytest.mark.parametrize(
    ("layout", "relative_paths", "expected_message"),
    [
        ("folders", ["ann/DSC1.jpg", "ann/DSC2.jpg", "bo/DSC3.jpg"], "no person has images from two cameras"),
        ("folders", ["ann/c1.jpg", "ann/c2.jpg"], "fewer than two people"),
        ("folders", ["c1.jpg"], "not inside a person's directory"),
        ("market1501", ["query/0001_c1.jpg"], "has no bounding_box_test"),
        ("market1501", ["query/ann.jpg"], "not named"),
        ("market1501", ["a/query/0001_c1.jpg", "b/query/0001_c1.jpg"], "contains both"),
        ("mars", ["a.jpg"], "the layouts are"),
    ],
)
def test_invalid_test_set_reports_cause(layout, relative_paths, expected_message):
    create_files(*relative_paths)
    with pytest.raises(UserError, match=expected_message):
        read_test_splits(make_config(layout))
