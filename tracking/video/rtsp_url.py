"""Validate and encode camera URLs, which often contain passwords."""

import re
from contextlib import suppress
from urllib.parse import quote, unquote, urlsplit

from runtime.common.errors import UserError
from runtime.common.redaction import LOGIN_PATTERN

SCHEMES = ("rtsp", "rtsps")
MAX_LOGIN_BYTES = 127  # FFmpeg silently truncates a longer user:password
RESERVED_LOGIN_CHARACTERS = " %/?#:"  # FFmpeg accepts the other ASCII characters unescaped


def is_url(source: str) -> bool:
    return "://" in source


def normalize_camera_url(raw_url: str) -> str:
    """Return `raw_url` with a lowercase scheme and percent-encoded login. Raise UserError unless it is an RTSP URL."""
    scheme, separator, remainder = raw_url.strip().partition("://")
    if not separator or scheme.lower() not in SCHEMES:
        raise UserError("a camera's URL must start with rtsp:// or rtsps://", "invalid_url")
    if "***" in remainder:
        raise UserError("the URL contains *** where a password was hidden; type the password again", "invalid_url")
    with suppress(ValueError):
        url = LOGIN_PATTERN.sub(_encode_login, f"{scheme.lower()}://{remainder}", count=1)
        parts = urlsplit(url)
        if parts.hostname and " " not in parts.hostname and parts.port != 0 and url.isprintable():
            return url.replace(" ", "%20")  # FFmpeg would send the space unescaped, which ends the request URI
    raise UserError("a camera's URL must have the form rtsp://[user:password@]host[:port]/path", "invalid_url")


def format_ffmpeg_url(url: str) -> str:
    """Remove the optional escapes from the login of a normalized `url`, so that it fits in MAX_LOGIN_BYTES."""
    return LOGIN_PATTERN.sub(lambda match: _remove_optional_escapes(match[0]), url, count=1)


def _encode_login(match: re.Match[str]) -> str:
    if re.match(r"[^:]*[/?]|[^:]*:\d+/", match[0]):
        message = "the URL's login is unclear: write / in a password as %2F and @ in the path as %40"
        raise UserError(message, "invalid_url")
    login = ":".join(_percent_encode_text(part) for part in match.groups() if part is not None)
    if len(_remove_optional_escapes(login)) > MAX_LOGIN_BYTES:
        raise UserError(f"the URL's user and password must fit in {MAX_LOGIN_BYTES} bytes together", "invalid_url")
    return login + "@"


def _remove_optional_escapes(login: str) -> str:
    def decode_escape(match: re.Match[str]) -> str:
        character = unquote(match[0])
        return match[0] if character in RESERVED_LOGIN_CHARACTERS else character

    return re.sub("%[2-7][0-9A-F]", decode_escape, login)


def _percent_encode_text(text: str) -> str:
    """Encode `text` exactly once. It counts as already encoded if every % in it starts a valid UTF-8 escape."""
    if not re.search(r"%(?![0-9a-fA-F]{2})", text):
        with suppress(UnicodeDecodeError):
            text = unquote(text, errors="strict")
    return quote(text, safe="")
