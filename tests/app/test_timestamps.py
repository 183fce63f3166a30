from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import example, given, reject
from hypothesis import strategies as st

from app.timestamps import format_time, parse_time


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-04T00:00:00Z",
        "2027-01-04t00:00:00.000000000z",
        " 2027-01-04 00:00:00,0\n",
        "2027-01-04",
        "2027-01-04T00",
        "2027-W01-1",
        "20270104T010000+0100",
        "20270104T010000 0100",
        "2027-01-04T05:30+05:30",
        "2027-01-04T05:30 05:30",
        "2027-01-04 01:00:00 01",
        "2027-01-03T19:00:00-05",
        "2027-01-04 01:00:00 +0100",
        "2027-01-04 01:00:00  0100",
        "2027-01-04 00:00:00 UTC",
        "2027-01-04 01:00 GMT+01:00",
        "2027-01-04T01:00+01:00[Europe/Paris]",
        "2027-01-04Z",
        "2027-01-03T24:00:00Z",
        "2027-01-03T23:59:60Z",
    ],
)
def test_common_formats_and_zones_are_parsed(text):
    assert parse_time(text) == datetime(2027, 1, 4, tzinfo=UTC).timestamp()


def test_offset_after_a_date_is_not_parsed_as_a_time_of_day():
    assert format_time(parse_time("2027-01-04+01:00")) == "2027-01-03T23:00:00.000Z"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "04/01/2027",
        "1701011200000",
        "2027-02-30",
        "2027-01-04T24:30",
        "2027-01-04T15:30.5",
        "2027-01-04T15:00+24:00",
        "2027-01-04T15:00 CET",
        "2027-01-04T15:00[Europe/Paris]",
        "0000-01-01",
        "0001-01-01T00:00+01:00",
        "9999-12-31T23:00-05:00",
        "9999-12-31T24:00",
    ],
)
def test_malformed_and_out_of_range_times_are_refused(text):
    with pytest.raises(ValueError, match="is not a time"):
        parse_time(text)


@given(st.datetimes(), st.integers(-1439, 1439))
@example(datetime.min, 0)
@example(datetime.max, 0)
def test_parse_and_format_round_trip(local_time, offset_minutes):
    local_time = local_time.replace(tzinfo=timezone(timedelta(minutes=offset_minutes)))
    try:
        expected = local_time.astimezone(UTC)
    except OverflowError:
        reject()
    actual = datetime.fromisoformat(format_time(parse_time(local_time.isoformat())))
    assert abs(actual - expected) < timedelta(milliseconds=2)
