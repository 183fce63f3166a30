"""Generated ICC profiles, because the licenses of the standard profile files do not allow redistribution."""

import io
import itertools
import struct

import numpy as np
from PIL import ImageCms

D50 = (0.9642, 1, 0.8249)
# The red, green and blue primaries in XYZ.
SRGB = ((0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141))
DISPLAY_P3 = ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841))
PROPHOTO = ((0.7977, 0.2880, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249))
SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
INK_GAIN = 2  # In `build_cmyk_profile`, the sRGB level is (1 - ink) ** INK_GAIN.
HEADER_BYTES = 128
TAG_ENTRY_BYTES = 12


def _pack_fixed_point(*numbers):
    return struct.pack(f"!{len(numbers)}i", *(round(number * 65536) for number in numbers))


def _pack_profile(class_and_spaces, tags):
    tags = tags | {b"wtpt": b"XYZ \0\0\0\0" + _pack_fixed_point(*D50)}
    tag_table = struct.pack("!I", len(tags))
    body_offset = HEADER_BYTES + len(tag_table) + TAG_ENTRY_BYTES * len(tags)
    body = b""
    for signature, content in tags.items():
        tag_table += struct.pack("!4sII", signature, body_offset + len(body), len(content))
        body += content
    total_bytes = body_offset + len(body)
    illuminant = _pack_fixed_point(*D50)
    header = struct.pack("!I4xI12s12x4s28x12s48x", total_bytes, 0x02400000, class_and_spaces, b"acsp", illuminant)
    return header + tag_table + body


def build_rgb_profile(primaries, gamma=None):
    """Return a matrix profile with a power curve of `gamma`, or by default the sRGB curve."""
    if gamma:
        curve = b"para\0\0\0\0" + b"\0\0\0\0" + _pack_fixed_point(gamma)
    else:
        curve = b"para\0\0\0\0" + b"\0\3\0\0" + _pack_fixed_point(*SRGB_CURVE)
    tags = {}
    for channel, xyz in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + _pack_fixed_point(*xyz)
        tags[channel + b"TRC"] = curve
    return _pack_profile(b"mntrRGB XYZ ", tags)


def build_cmyk_profile(grid_size=9):
    """Return a lookup table profile with `grid_size` levels per ink."""
    inks = np.array(list(itertools.product(np.linspace(0, 1, grid_size), repeat=4)))
    srgb_levels = ((1 - inks[:, :3]) * (1 - inks[:, 3:])) ** INK_GAIN
    linear_levels = np.where(srgb_levels > 0.04045, ((srgb_levels + 0.055) / 1.055) ** 2.4, srgb_levels / 12.92)
    xyz_grid = (linear_levels @ SRGB * 32768).round().astype(">u2").tobytes()
    identity_curve = struct.pack("!2H", 0, 65535)
    lookup_table = b"mft2\0\0\0\0" + bytes([4, 3, grid_size, 0])
    lookup_table += _pack_fixed_point(*np.eye(3).flat) + struct.pack("!2H", 2, 2)
    lookup_table += identity_curve * 4 + xyz_grid + identity_curve * 3
    return _pack_profile(b"scnrCMYKXYZ ", {b"A2B0": lookup_table})


def convert_to_profile(image, profile):
    """Convert a Pillow image from sRGB to the color space of `profile`."""
    return ImageCms.profileToProfile(image, ImageCms.createProfile("sRGB"), io.BytesIO(profile))
