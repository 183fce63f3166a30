"""Reads the capture time of an image from its EXIF tags."""

import struct
import time
from datetime import datetime
from typing import IO

from PIL import ExifTags, Image

from runtime.common.images import IMAGE_FORMATS

EARLIEST_YEAR = 2001  # a camera whose clock was never set reports 1970, 1980 or 2000


def read_capture_time(file: IO[bytes]) -> float | None:
    """Return DateTimeOriginal in UTC seconds, at most now, or None if it is absent or invalid. No pixels are decoded.

    Without OffsetTimeOriginal, the time is in this machine's time zone.
    """
    file.seek(0)
    try:
        with Image.open(file, formats=IMAGE_FORMATS) as image:
            tags = Image.Image.getexif(image).get_ifd(ExifTags.IFD.Exif)  # PNG's override would decode the image
        capture_time = datetime.strptime(tags[ExifTags.Base.DateTimeOriginal].strip("\0 "), "%Y:%m:%d %H:%M:%S")
        if offset := tags.get(ExifTags.Base.OffsetTimeOriginal, "").strip("\0 :"):
            capture_time = capture_time.replace(tzinfo=datetime.strptime(offset, "%z").tzinfo)
        return min(capture_time.timestamp(), time.time()) if capture_time.year >= EARLIEST_YEAR else None
    except (KeyError, AttributeError, TypeError, ValueError, OverflowError, SyntaxError, OSError, struct.error):
        return None
