"""Mask the credentials in a URL."""

import re

# The login extends to the last @, because users enter passwords that contain @ / ? # without percent-encoding.
LOGIN_PATTERN = re.compile(r"(?<=://)([^:]*?)(?::(.*))?@(?=[^@]*$)", re.DOTALL)
_SECRET_PATTERN = re.compile(r"(?i)(?<=[?&;/_])(\w*(?:pass|pwd|token|key|auth|secret)\w*=)[^&]*")


def redact_url(url: str) -> str:
    """Return `url` with its password and secret parameters masked, for responses, logs and error messages."""
    without_login = LOGIN_PATTERN.sub(lambda login: f"{login[1]}:***@" if login[2] else "***@", url, count=1)
    return _SECRET_PATTERN.sub(r"\1***", without_login)
