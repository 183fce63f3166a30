"""Bound the time that parsing and validating a JSON document holds the event loop."""

MAX_JSON_BYTES = 2**20
MAX_JSON_VALUES = 20_000  # The largest valid document, a camera with the most ignore regions, has about 15,100.


def exceeds_value_limit(document: bytes) -> bool:
    """Return whether `document` has over MAX_JSON_VALUES values, without parsing it.

    Every nested value follows one of the counted delimiters. Those inside strings count too.
    """
    return sum(map(document.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES
