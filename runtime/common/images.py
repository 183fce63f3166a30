"""Decode, encode, resize and crop images."""

import io
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import cv2
import numpy as np
import PIL.Image
import pillow_heif
from PIL import ExifTags, ImageCms

from runtime.common.errors import TooLargeError, UserError
from runtime.common.types import FloatArray, Image

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # JPEG's limit. Pillow allocates memory for each row, so a narrow image can cost more than a square.
STRIP_PIXELS = 2**20
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "GIF", "BMP")
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".heic", ".heif", ".avif", ".tif", ".tiff", ".gif", ".bmp"}

BACKGROUND_COLOR = (128, 128, 128)  # replaces transparent pixels
FLIP_CODE_BY_ORIENTATION = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # EXIF orientation -> argument of cv2.flip
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
MAX_IGNORED_PROFILE_SHIFT = 3  # levels of 255

MAX_MONOCHROME_TINT = 4  # levels of 255
MONOCHROME_THUMBNAIL_SIDE = 384
MONOCHROME_PATCH_SIDE = 8
OVEREXPOSED_LEVEL = 245

pillow_heif.register_heif_opener()


def decode_image(content: bytes, name: str) -> Image:
    """Decode an image in any of IMAGE_FORMATS. `name` identifies it in error messages."""
    with open_image(io.BytesIO(content), name) as pil_image:
        return decode_opened_image(pil_image)


@contextmanager
def open_image(file: IO[bytes], name: str) -> Iterator[PIL.Image.Image]:
    """Read the header and check the dimensions. Decoding errors within the context are raised as UserError."""
    too_large_error = TooLargeError(f"{name} has more than {MAX_PIXELS:,} pixels; scale it down")
    try:
        with PIL.Image.open(file, formats=IMAGE_FORMATS) as pil_image:
            width, height = pil_image.size
            if width * height > MAX_PIXELS:
                raise too_large_error
            if max(width, height) > MAX_SIDE:
                raise TooLargeError(f"{name} is {width}x{height} pixels; a side must be at most {MAX_SIDE}")
            yield pil_image
    except PIL.Image.DecompressionBombError:
        raise too_large_error from None
    except PIL.Image.UnidentifiedImageError:
        raise UserError(f"{name} is not an image ({', '.join(IMAGE_FORMATS)})", "not_a_picture") from None
    except (OSError, ValueError, SyntaxError, EOFError, IndexError, RuntimeError) as error:
        raise UserError(f"{name} is a damaged image: {error}", "not_a_picture") from None


def decode_opened_image(pil_image: PIL.Image.Image) -> Image:
    """Decode an image from `open_image`, and close it, which frees Pillow's copy before the rotation makes another."""
    pil_image.load()  # For a TIFF, this applies the orientation and removes the tag.
    orientation = _read_orientation(pil_image)
    image = _convert_to_rgb(pil_image)
    pil_image.close()
    return _apply_orientation(image, orientation)


def _read_orientation(pil_image: PIL.Image.Image) -> int:
    """Return the EXIF orientation. ImageOps.exif_transpose is unsuitable: it fails if any other tag is malformed."""
    with suppress(SyntaxError, ValueError, struct.error):
        return pil_image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def _apply_orientation(image: Image, orientation: int) -> Image:
    """Rotate with OpenCV, which is several times as fast as Pillow on a large image."""
    if orientation in TRANSPOSED_ORIENTATIONS:
        image = cv2.transpose(image)
    if orientation in FLIP_CODE_BY_ORIENTATION:
        image = cv2.flip(image, FLIP_CODE_BY_ORIENTATION[orientation])
    return image


def _convert_to_rgb(pil_image: PIL.Image.Image) -> Image:
    """Convert strip by strip, since each step of the conversion copies its input."""
    convert_strip = _build_strip_converter(pil_image)
    image = np.empty((pil_image.height, pil_image.width, 3), np.uint8)
    for top, strip in _iterate_strips(pil_image):
        image[top : top + strip.height] = convert_strip(strip)
    return image


def _iterate_strips(pil_image: PIL.Image.Image) -> Iterator[tuple[int, PIL.Image.Image]]:
    """Yield the first row's index and a copy of each horizontal strip of about STRIP_PIXELS pixels."""
    row_count = max(1, STRIP_PIXELS // pil_image.width)
    for top in range(0, pil_image.height, row_count):
        bottom = min(top + row_count, pil_image.height)
        yield top, pil_image.crop((0, top, pil_image.width, bottom))


def _build_strip_converter(pil_image: PIL.Image.Image) -> Callable[[PIL.Image.Image], Image]:
    # Pillow's convert() would clip levels of more than 8 bits, not scale them. A single-channel result is broadcast.
    if pil_image.mode.startswith("I;16"):
        return lambda strip: (np.asarray(strip) >> 8).astype(np.uint8)[..., None]
    if pil_image.mode in ("F", "I"):
        # Floats and 32-bit integers have no standard white level, so use the smallest common level that roughly fits.
        max_level = max(float(_read_levels(strip).max()) for _, strip in _iterate_strips(pil_image))
        white_level = next((level for level in (1, 255, 65535) if max_level <= 1.5 * level), max_level)
        return lambda strip: cv2.convertScaleAbs(_read_levels(strip), alpha=255 / white_level)[..., None]

    has_transparency = pil_image.has_transparency_data
    mode = pil_image.mode if pil_image.mode in ("CMYK", "L") and not has_transparency else "RGB"
    profile = pil_image.info.get("icc_profile")
    transform = _build_srgb_transform(profile, mode) if isinstance(profile, bytes) else None

    def convert_strip(strip: PIL.Image.Image) -> Image:
        if has_transparency:  # The color of a transparent pixel is arbitrary, and no viewer displays it.
            layer = strip.convert("RGBA")
            strip = PIL.Image.new("RGB", strip.size, BACKGROUND_COLOR)
            strip.paste(layer, mask=layer)
        elif strip.mode != mode:
            strip = strip.convert(mode)
        if transform:
            strip = transform.apply(strip)
        return np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))

    return convert_strip


def _read_levels(strip: PIL.Image.Image) -> FloatArray:
    """Return the gray levels as finite, non-negative float32 values."""
    return np.nan_to_num(np.array(strip, np.float32), copy=False, posinf=0, neginf=0).clip(0)


def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is invalid, is for another mode, or shifts no level by more than the ignored amount."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # Sample the color space on a grid of 6 levels per channel: 0, 51, ..., 255.
    channel_count = len(mode)
    grid_levels = np.indices((6,) * channel_count, np.uint8).reshape(channel_count, -1).T * 51
    samples = PIL.Image.frombytes(mode, (len(grid_levels), 1), grid_levels.tobytes())
    shifts = cv2.absdiff(np.asarray(transform.apply(samples)), np.asarray(samples.convert("RGB")))
    return transform if shifts.max() > MAX_IGNORED_PROFILE_SHIFT else None


def read_image(path: Path) -> Image:
    return decode_image(path.read_bytes(), str(path))


def write_image(path: Path, image: Image) -> None:
    """Write `image` in the format that the suffix of `path` selects, creating the directory if necessary."""
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(image).save(path)


def list_images(directory: Path) -> list[Path]:
    """Return the sorted paths of the images in `directory` and its subdirectories, except hidden ones."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory")
    paths = sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES and not _is_hidden(path.relative_to(directory)) and path.is_file()
    )
    if not paths:
        raise UserError(f"{directory} contains no images")
    return paths


def _is_hidden(relative_path: Path) -> bool:
    return any(part.startswith(".") for part in relative_path.parts)


def encode_jpeg(image: Image, quality: int = 90) -> bytes:
    bgr_image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    _, encoded = cv2.imencode(".jpg", bgr_image, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return encoded.tobytes()


def resize_image(image: Image, width: int, height: int) -> Image:
    """Halve by area averaging while possible, then sample bilinearly. Bilinear alone aliases; area alone is slow."""
    while image.shape[1] >= 2 * width and image.shape[0] >= 2 * height:
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(image, (width, height))


def resize_to_max_side(image: Image, max_side: int) -> Image:
    """Downscale `image` so that neither side exceeds `max_side` pixels. A smaller image is returned without a copy."""
    height, width = image.shape[:2]
    scale = max_side / max(height, width)
    if scale >= 1:
        return image
    return resize_image(image, max(1, round(width * scale)), max(1, round(height * scale)))


def crop_image(image: Image, box: FloatArray) -> Image:
    """Return a view of the pixels that `box` (x1, y1, x2, y2) covers, even partly. The box must overlap the image."""
    left = max(0, int(box[0]))
    top = max(0, int(box[1]))
    right = int(np.ceil(box[2]))
    bottom = int(np.ceil(box[3]))
    return image[top:bottom, left:right]


def is_monochrome(image: Image) -> bool:
    """Return whether chroma is a linear function of brightness, as in a grayscale or tinted infrared image."""
    # Average over patches, because encoders store chroma at a lower resolution.
    thumbnail = resize_to_max_side(image, MONOCHROME_THUMBNAIL_SIDE)
    patch_colors = _average_patches(thumbnail)

    # Exclude overexposed patches, which lose their tint.
    is_overexposed = (thumbnail > OVEREXPOSED_LEVEL).astype(np.float32)
    overexposed_fractions = _average_patches(is_overexposed).max(1)
    is_usable = overexposed_fractions <= max(0.02, np.median(overexposed_fractions))
    patch_colors = patch_colors[is_usable].astype(np.float32)

    chroma = patch_colors[:, ::2] - patch_colors[:, 1:2]  # red minus green, blue minus green
    design_matrix = np.vander(patch_colors.mean(1), 2)
    coefficients = np.linalg.lstsq(design_matrix, chroma)[0]
    residuals = np.abs(chroma - design_matrix @ coefficients).max(1)
    # A high quantile detects a few colored objects in a gray scene; unlike the maximum, it ignores overlaid text.
    return bool(np.quantile(residuals, 0.99) < MAX_MONOCHROME_TINT + np.abs(chroma).mean() / 5)


def _average_patches(image: Image) -> FloatArray:
    """Return the mean of each patch of MONOCHROME_PATCH_SIDE pixels, with shape (patches, 3) and the input's dtype."""
    column_count = math.ceil(image.shape[1] / MONOCHROME_PATCH_SIDE)
    row_count = math.ceil(image.shape[0] / MONOCHROME_PATCH_SIDE)
    return cv2.resize(image, (column_count, row_count), interpolation=cv2.INTER_AREA).reshape(-1, 3)
