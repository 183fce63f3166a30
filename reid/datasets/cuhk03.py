"""Extract the 767/700 protocol of CUHK03 from its MATLAB file into directories with the layout of Market-1501."""

import shutil
from pathlib import Path

import numpy as np

from runtime.common.errors import MissingExtraError, UserError
from runtime.common.images import write_image


def unpack_cuhk03(archive_path: Path, protocol_path: Path, box_type: str, directory_names: dict[str, str]) -> Path:
    """Extract the images unless that was done before, and return their directory, which is next to `archive_path`.

    `box_type` is `labeled` or `detected`. `directory_names` maps each split to the name of its subdirectory.
    """
    output_directory = archive_path.with_name(f"unpacked-{box_type}")
    if output_directory.exists():
        return output_directory
    from scipy.io import loadmat

    try:
        import h5py
    except ModuleNotFoundError:
        raise MissingExtraError(f"reading {archive_path.name}", "train") from None

    temporary_directory = output_directory.with_suffix(".part")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    try:
        protocol = loadmat(protocol_path, squeeze_me=True)
        with h5py.File(archive_path) as archive:
            camera_pairs = [archive[reference] for reference in archive[box_type][0]]
            for split, directory_name in directory_names.items():
                # MATLAB indices start at 1, and HDF5 exposes MATLAB arrays with their axes reversed.
                for index in np.atleast_1d(protocol[f"{split}_idx"]).astype(int) - 1:
                    pair, person, camera, image_number = map(int, Path(protocol["filelist"][index]).stem.split("_"))
                    image_reference = camera_pairs[pair - 1][image_number - 1, person - 1]
                    image = archive[image_reference][:].T
                    file_name = f"{pair}{person:03}_c{camera}_{image_number}.png"
                    write_image(temporary_directory / directory_name / file_name, image)
    except (KeyError, IndexError, ValueError) as error:
        raise UserError(f"{archive_path} and {protocol_path} are not CUHK03 and its protocol: {error!r}") from None
    return temporary_directory.rename(output_directory)
