"""Parse and format ISO 8601 timestamps."""

import re
from datetime import UTC, datetime, timedelta

EPOCH = datetime.fromtimestamp(0, UTC)
MAX_DATETIME = datetime.max.replace(tzinfo=UTC)
# fromisoformat alone accepts any character for the T, and so misreads 2027-01-04+01:00 and certain Unix times.
_TIMESTAMP_PATTERN = re.compile(
    r"""
    (?P<date> \d{4} -? (?: \d\d -? \d\d | W\d\d (?: -? \d)? ))
    (?: [T_ ] (?P<hour> \d\d) (?: :? (?P<minute> \d\d) (?: :? (?P<second> \d\d) (?P<fraction> [.,]\d+)? )? )? )?
    (?: [ ]? (?: Z | UTC | GMT )
      | (?: [ ]? (?: UTC | GMT )? (?P<sign> [+-]) | [ ]{1,2} )  # a + arrives as a space if a query was not encoded
        (?P<offset> \d\d (?: :? [0-5]\d)? ) (?: \[ [\w/+-]+ \] )?  # Java and JavaScript add the zone's name
    )?
    """,
    re.VERBOSE | re.ASCII,
)


def parse_time(text: str) -> float:
    """Return the Unix time of the ISO 8601 `text`, which is UTC if it has no zone. Raise ValueError if invalid."""
    format_error = ValueError(f"{text!r} is not a time such as 2027-01-04T15:00:00+01:00")
    match = _TIMESTAMP_PATTERN.fullmatch(text.strip().upper())
    if not match:
        raise format_error
    hour = match["hour"] or "00"
    minute = match["minute"] or "00"
    second = match["second"] or "00"
    fraction = match["fraction"] or ""
    carry = timedelta()
    if (hour, minute, second, fraction) == ("24", "00", "00", ""):  # the end of the day
        hour = "00"
        carry = timedelta(days=1)
    elif second == "60":  # a leap second
        second = "59"
        carry = timedelta(seconds=1)
    utc_offset = (match["sign"] or "+") + (match["offset"] or "00")
    try:
        parsed = datetime.fromisoformat(f"{match['date']}T{hour}:{minute}:{second}{fraction}{utc_offset}")
        return (parsed.astimezone(UTC) + carry).timestamp()
    except ValueError:
        raise format_error from None
    except OverflowError:
        raise ValueError(f"{text!r} is not a time within the years 1 to 9999 in UTC") from None


def format_time(timestamp: float) -> str:
    """Return the Unix time `timestamp` as RFC 3339 in UTC, with milliseconds."""
    # A float rounds the last instant of the year 9999 up, beyond MAX_DATETIME.
    time_since_epoch = min(timedelta(seconds=timestamp), MAX_DATETIME - EPOCH)
    return (EPOCH + time_since_epoch).isoformat(timespec="milliseconds").replace("+00:00", "Z")
