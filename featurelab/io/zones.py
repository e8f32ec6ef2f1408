"""Time zone parsing."""

import datetime as dt
import re
from contextlib import suppress
from zoneinfo import ZoneInfo

from featurelab.errors import FeaturelabError


def parse_time_zone(name: str) -> dt.tzinfo:
    """Return the time zone for `name`: an IANA name, or an offset such as `+05:30` or `UTC-8`."""
    if name.upper() in ("UTC", "Z"):
        return dt.UTC
    if offset_match := re.fullmatch(
        r"(?:UTC|GMT)?([+-])(1[0-4]|0?[0-9])(?::?(00|15|30|45))?", name
    ):
        sign, offset_hours, offset_minutes = offset_match.groups("0")
        return dt.timezone(
            dt.timedelta(hours=int(sign + offset_hours), minutes=int(sign + offset_minutes))
        )
    with suppress(KeyError, ValueError, OSError):
        if name != "localtime":  # it is machine-dependent
            return ZoneInfo(name)
    raise FeaturelabError(
        f"--time-zone {name!r} is not a valid time zone; use an IANA name such as "
        "America/New_York, or an offset such as UTC-05:00"
    )
