"""Parse timestamps that name a zone other than --time-zone, such as `2024-03-01 18:00 CET`."""

import datetime as dt
import zoneinfo
from functools import cache

import numpy as np
import polars as pl

from featurelab.data.times import get_local_zone_names
from featurelab.spec.time_formats import TimeFormat
from featurelab.spec.time_zones import parse_utc_seconds

# A clock time, the name, and the year that Java writes after it.
NAMED_ZONE = (
    r"(?i)(?P<clock>[0-9]:[0-9]{2}(?:[.,][0-9]+)?(?: ?[ap]m\b)?) ?[\[(]?"
    r"(?P<name>[a-z]{3,5}|[a-z]+/[a-z_/-]+|[a-z][a-z ]+ time)[\])]?(?P<year> [0-9]{4})? *$"
)


def remove_zone_names(text: pl.Series) -> pl.Series:
    return text.str.replace(NAMED_ZONE, "${clock}${year}")


def parse_zoned_times(text: pl.Series, time_format: TimeFormat, zone: str) -> np.ndarray:
    """Return `text` as UTC epoch seconds, with NaN for values that cannot be parsed.

    A timestamp with an unknown time zone name is parsed in `zone`.
    """
    epoch_seconds = parse_utc_seconds(text, time_format, zone)[0]
    unparsed_indices = np.flatnonzero(np.isnan(epoch_seconds))
    zone_names = text.gather(unparsed_indices).str.extract(NAMED_ZONE, 2).str.to_lowercase()
    local_names = {zone_name.lower() for zone_name in get_local_zone_names(zone)}
    for zone_name in zone_names.drop_nulls().unique():
        named_zone = zone if zone_name in local_names else _get_zones_by_name().get(zone_name, zone)
        named_indices = unparsed_indices[(zone_names == zone_name).fill_null(False).to_numpy()]
        clock_text = remove_zone_names(text.gather(named_indices))
        epoch_seconds[named_indices] = parse_utc_seconds(clock_text, time_format, named_zone)[0]
    return epoch_seconds


@cache
def _get_zones_by_name() -> dict[str, str]:
    """Return a `parse_time_zone` argument for each lowercase IANA name and abbreviation.

    An ambiguous abbreviation maps to its minimum UTC offset, so that no time is underestimated.
    """
    zone_keys = zoneinfo.available_timezones() - {"localtime"}
    zoned_times = [
        dt.datetime(2024, month, 1, tzinfo=zoneinfo.ZoneInfo(zone_key))
        for zone_key in zone_keys
        for month in (1, 7)
    ]
    zoned_times.sort(key=lambda zoned_time: zoned_time.utcoffset() or dt.timedelta(), reverse=True)
    offset_by_abbreviation = {
        str(zoned_time.tzname()).lower(): zoned_time.strftime("%z") for zoned_time in zoned_times
    }
    return {zone_key.lower(): zone_key for zone_key in zone_keys} | offset_by_abbreviation
