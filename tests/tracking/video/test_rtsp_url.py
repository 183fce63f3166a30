"""Validation, encoding and redaction of camera URLs."""

import pytest

from runtime.common.errors import UserError
from runtime.common.redaction import redact_url
from tracking.video.rtsp_url import normalize_camera_url


@pytest.mark.parametrize(
    ("raw_url", "expected_url", "expected_redacted_url"),
    [
        ("RTSP://cam/a ", "rtsp://cam/a", "rtsp://cam/a"),
        ("rtsp://me:p@s/s#?@cam:554/a", "rtsp://me:p%40s%2Fs%23%3F@cam:554/a", "rtsp://me:***@cam:554/a"),
        ("rtsp://me:p%40ss@cam/a", "rtsp://me:p%40ss@cam/a", "rtsp://me:***@cam/a"),
        ("rtsp://me:50%be@cam/a", "rtsp://me:50%25be@cam/a", "rtsp://me:***@cam/a"),
        ("rtsp://me:a b@cam/front door", "rtsp://me:a%20b@cam/front%20door", "rtsp://me:***@cam/front%20door"),
        ("rtsp://cam/a?password=x&b=1", "rtsp://cam/a?password=x&b=1", "rtsp://cam/a?password=***&b=1"),
    ],
)
def test_password_is_encoded_once_and_redacted(raw_url, expected_url, expected_redacted_url):
    url = normalize_camera_url(raw_url)
    assert url == expected_url
    assert redact_url(url) == expected_redacted_url


@pytest.mark.parametrize(
    "url",
    [
        "/etc/hosts",
        "file:///etc/hosts",
        "rtsp://",
        "rtsp://cam:port/a",
        "rtsp://my cam/a",
        f"rtsp://me:{'x' * 125}@cam/a",
        "rtsp://cam/a\nb",
        "rtsp://me:***@cam",
        "rtsp://cam:554/a?pwd=x@y",
    ],
)
def test_invalid_url_is_rejected(url):
    with pytest.raises(UserError):
        normalize_camera_url(url)
