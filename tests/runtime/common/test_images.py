"""Image decoding: formats, orientation, color modes, color_profiles and size limits."""

import io
import itertools
from contextlib import suppress

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from app.demo_data import create_person_sprite, load_person_crop, load_sample_image, paste_sprite, render_background
from app.services.query_images import locate_people
from runtime.common import images
from runtime.common.errors import TooLargeError, UserError
from runtime.common.images import decode_image, resize_image
from tests.support import color_profiles


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


@pytest.mark.parametrize("image_format", images.IMAGE_FORMATS)
def test_each_format_decodes_to_the_original_image(image_format):
    original = load_person_crop("dark-coat")
    decoded = decode_image(encode_image(Image.fromarray(original), image_format), "")
    assert np.abs(decoded - original.astype(int)).mean() < 8


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(np.arange(36, dtype=np.uint8).reshape(3, 4, 3))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encode_image(image, "PNG", exif=exif))))
    assert np.array_equal(decode_image(encode_image(image, image_format, exif=exif), ""), upright)


@pytest.mark.filterwarnings("ignore")
def test_corrupted_header_decodes_or_raises_user_error():
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "Maker", 0x011A: 72.0, 0x0132: "2027:01:04 15:00:00"})
    content = encode_image(Image.new("RGB", (16, 16)), "JPEG", exif=exif)
    decoded_count = 0
    for offset, value in itertools.product(range(150), (0, 1, 2, 5, 255)):
        with suppress(UserError):
            corrupted = content[:offset] + bytes([value]) + content[offset + 1 :]
            decoded_count += decode_image(corrupted, "").ndim == 3
    assert decoded_count > 600


@pytest.fixture(scope="module")
def person():
    """A person in a red coat, because a wrong color space barely changes unsaturated colors."""
    image = resize_image(load_person_crop("light-coat"), 64, 160).copy()
    image[30:90] = image[30:90] * [1, 0.35, 0.3]
    return Image.fromarray(image)


@pytest.fixture
def assert_equivalent_image(models):
    def assert_decodes_like(content, original, max_mean_error=4):
        expected_image = decode_image(encode_image(original, "JPEG", quality=95), "expected.jpg")
        image = decode_image(content, "wrong-suffix.txt")
        assert (image.shape, image.dtype) == (expected_image.shape, np.uint8)
        assert np.abs(image - expected_image.astype(int)).mean() < max_mean_error
        embedding, expected_embedding = models.embedder.embed([image, expected_image])
        assert embedding @ expected_embedding > 0.97

    return assert_decodes_like


@pytest.mark.parametrize("image_format", ["JPEG", "MPO", "PNG", "WEBP", "HEIF", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_preserves_embedding(person, assert_equivalent_image, image_format, orientation):
    inverse_transpositions = {
        2: "FLIP_LEFT_RIGHT",
        3: "ROTATE_180",
        4: "FLIP_TOP_BOTTOM",
        5: "TRANSPOSE",
        6: "ROTATE_90",
        7: "TRANSVERSE",
        8: "ROTATE_270",
    }
    stored = (
        person.transpose(Image.Transpose[inverse_transpositions[orientation]]) if orientation > 1 else person.copy()
    )
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"MPO": {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}, "AVIF": {"speed": 10}}
    options = options.get(image_format, {}) | ({} if image_format == "TIFF" else {"quality": 95})
    assert_equivalent_image(encode_image(stored, image_format, exif=exif.tobytes(), **options), person)


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        *itertools.product(["JPEG", "TIFF"], ["CMYK", "YCbCr", "L"]),
        *itertools.product(["PNG", "TIFF", "GIF", "BMP"], ["P", "1"]),
        *itertools.product(["PNG", "TIFF", "WEBP", "HEIF", "AVIF", "BMP"], ["RGBA"]),
        *itertools.product(["PNG", "TIFF"], ["LA"]),
        ("TIFF", "PA"),
        ("TIFF", "LAB"),
    ],
)
def test_color_mode_preserves_embedding(person, assert_equivalent_image, image_format, mode):
    stored = person.quantize().convert(mode) if mode[0] == "P" else person.convert(mode)
    original = stored.convert("RGB") if mode in ("1", "L", "LA") else person
    options = {} if image_format == "TIFF" else {"quality": 95}
    assert_equivalent_image(encode_image(stored, image_format, **options), original, 6)


@pytest.mark.parametrize(
    ("dtype", "white_level"), [("<u2", 65535), (">u2", 65535), ("i4", 255), ("i4", 65535), ("f4", 1), ("f4", 255)]
)
def test_grayscale_bit_depth_preserves_embedding(person, assert_equivalent_image, dtype, white_level):
    gray_image = person.convert("L")
    assert_equivalent_image(
        encode_image(Image.fromarray((np.asarray(gray_image) / 255 * white_level).astype(dtype)), "TIFF"), gray_image
    )


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".heic"])
def test_16_bit_color_preserves_embedding(person, assert_equivalent_image, suffix):
    image_16_bit = np.asarray(person).astype(np.uint16) * 257
    file = io.BytesIO()
    if suffix == ".heic":
        pillow_heif.encode("RGB;16", person.size, image_16_bit.tobytes(), file, quality=95)
    else:
        file.write(cv2.imencode(suffix, image_16_bit[..., ::-1])[1])
    assert_equivalent_image(file.getvalue(), person)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF"])
@pytest.mark.parametrize(
    "color_space", [(color_profiles.DISPLAY_P3,), (color_profiles.PROPHOTO, 1.8)], ids=["p3", "prophoto"]
)
def test_wide_gamut_profile_is_converted_to_srgb(person, assert_equivalent_image, image_format, color_space):
    profile = color_profiles.build_rgb_profile(*color_space)
    options = {"icc_profile": profile} | ({} if image_format == "TIFF" else {"quality": 95})
    assert_equivalent_image(
        encode_image(color_profiles.convert_to_profile(person, profile), image_format, **options), person
    )
    red = color_profiles.convert_to_profile(Image.new("RGB", (16, 16), (220, 40, 40)), profile)
    assert decode_image(encode_image(red, image_format, **options), "")[8, 8].tolist() == pytest.approx(
        [220, 40, 40], abs=5
    )


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
def test_cmyk_profile_is_applied(person, assert_equivalent_image, image_format):
    cmyk_image = person.point(lambda level: 255 * (level / 255) ** (1 / color_profiles.INK_GAIN)).convert("CMYK")
    options = {} if image_format == "TIFF" else {"quality": 95}
    assert_equivalent_image(
        encode_image(cmyk_image, image_format, icc_profile=color_profiles.build_cmyk_profile(), **options), person, 6
    )


@pytest.mark.parametrize(
    "profile",
    [b"junk", color_profiles.build_cmyk_profile(2), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()],
    ids=["broken", "for-another-mode", "srgb"],
)
def test_invalid_or_srgb_profile_leaves_pixels_unchanged(person, profile):
    assert np.array_equal(decode_image(encode_image(person, "PNG", icc_profile=profile), ""), person)


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "TIFF", "GIF"])
def test_transparent_pixels_become_the_background_color(assert_equivalent_image, image_format):
    sprite = create_person_sprite("light-coat", 160).copy()
    is_transparent = sprite[..., 3] < 128
    sprite[is_transparent] = (0, 255, 0, 0)
    sprite[~is_transparent, 3] = 255
    visible = Image.fromarray(np.where(is_transparent[..., None], np.uint8(128), sprite[..., :3]))
    assert_equivalent_image(encode_image(Image.fromarray(sprite), image_format, lossless=True, exact=True), visible)


@pytest.mark.parametrize("image_format", ["PNG", "WEBP"])
def test_invalid_exif_is_ignored(person, image_format):
    assert np.array_equal(
        decode_image(encode_image(person, image_format, exif=b"Exif\0\0not a TIFF", lossless=True), ""), person
    )


def test_sixteen_bit_levels_are_scaled():
    image = Image.fromarray(np.full((9, 9), 0x8000, np.uint16))
    assert decode_image(encode_image(image, "PNG"), "")[0, 0].tolist() == [128] * 3


def test_too_many_pixels_are_refused_before_decoding():
    with pytest.raises(TooLargeError):
        decode_image(encode_image(Image.new("1", (9000, 9000)), "PNG")[:200], "huge")


def test_side_above_the_limit_is_refused_before_decoding():
    with pytest.raises(TooLargeError, match="1x70000"):
        decode_image(encode_image(Image.new("1", (1, 70_000)), "PNG")[:100], "narrow")


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK", "I;16", "F"])
def test_strip_height_does_not_change_the_result(person, monkeypatch, mode):
    image = person.convert("L").convert(mode) if mode in ("I;16", "F") else person.convert(mode)
    if mode == "F":
        image.paste(1.0, (0, 0, image.width, 20))  # Strips must share the white level of the whole image.
    content = encode_image(image, "TIFF")
    expected = decode_image(content, "")
    monkeypatch.setattr(images, "STRIP_PIXELS", 7 * image.width)
    assert np.array_equal(decode_image(content, ""), expected)


@pytest.mark.parametrize("size", [(24, 60), (64, 128), (190, 500), (700, 1800)])
def test_auto_mode_treats_a_person_crop_as_a_single_box(models, size):
    boxes = locate_people(
        resize_image(load_person_crop("light-coat"), *size), models.detector, models.min_score, "auto", None
    )
    assert boxes.tolist() == [[0, 0, *size]]


def test_auto_mode_detects_people_in_narrow_scenes(models):
    scene = render_background(0)
    paste_sprite(scene, create_person_sprite("dark-coat", 150), 60)
    (box,) = locate_people(scene[:, :170], models.detector, models.min_score, "auto", None)
    assert box[3] - box[1] == pytest.approx(150, abs=15)
    assert (
        len(locate_people(load_sample_image()[380:920, 45:360], models.detector, models.min_score, "auto", None)) == 2
    )
