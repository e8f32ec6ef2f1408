"""A deployment's cron schedule and its time zone."""

import datetime as dt
from typing import Any
from zoneinfo import ZoneInfo

from featurelab.errors import FeaturelabError
from featurelab.io.zones import parse_time_zone

# Prefect accepts only IANA names. By UTC offset in hours, these have no daylight saving time.
# The sign in an Etc/GMT name is the opposite of the offset's.
FIXED_OFFSET_ZONES: dict[float, str] = {
    **{hours: f"Etc/GMT{-hours:+d}" for hours in range(-12, 15)},
    -9.5: "Pacific/Marquesas",
    0: "UTC",
    3.5: "Asia/Tehran",
    4.5: "Asia/Kabul",
    5.5: "Asia/Kolkata",
    5.75: "Asia/Kathmandu",
    6.5: "Asia/Yangon",
    8.75: "Australia/Eucla",
    9.5: "Australia/Darwin",
}


def get_iana_name(time_zone: str) -> str:
    """Return the IANA name of a zone that always has the UTC offset of the `time_zone` setting."""
    parsed_zone = parse_time_zone(time_zone)
    if isinstance(parsed_zone, ZoneInfo):
        return parsed_zone.key
    offset_hours = (parsed_zone.utcoffset(None) or dt.timedelta()) / dt.timedelta(hours=1)
    if offset_hours not in FIXED_OFFSET_ZONES:
        raise FeaturelabError(
            f"Prefect schedules need an IANA time zone, and none has the fixed offset "
            f"time_zone={time_zone!r}; set time_zone to a name such as America/St_Johns, or omit "
            "the schedule and create it on the Prefect server"
        )
    return FIXED_OFFSET_ZONES[offset_hours]


def build_schedule(cron: str, time_zone: str | None, existing_deployment: Any) -> Any:
    """Return a schedule for `cron` in `time_zone`.

    If `time_zone` is None, the schedule uses the time zone of `existing_deployment`.
    """
    from prefect.schedules import Cron

    cron_options: dict[str, Any] = {}
    if existing_deployment and existing_deployment.schedules:
        previous_schedule = existing_deployment.schedules[0]
        cron_options = {
            "slug": previous_schedule.slug,  # the server rejects a replacement that drops the slug
            "parameters": previous_schedule.parameters,
            "timezone": previous_schedule.schedule.timezone,
            "day_or": getattr(previous_schedule.schedule, "day_or", True),
        }
    if time_zone:
        cron_options["timezone"] = get_iana_name(time_zone)
    return Cron(cron, **cron_options)


def describe_schedule(deployment: Any) -> str:
    """Return the schedule of `deployment` as a verb phrase, such as "runs at '0 3 * * *'"."""
    active_schedules = [entry.schedule for entry in deployment.schedules if entry.active]
    if not active_schedules:
        return "has no active schedule"
    schedule_text = " and ".join(map(_format_schedule, active_schedules))
    return (
        f"is paused, with the schedule {schedule_text}"
        if deployment.paused
        else f"runs at {schedule_text}"
    )


def _format_schedule(schedule: Any) -> str:
    if not hasattr(schedule, "cron"):
        return str(schedule)
    if schedule.timezone in (None, "UTC"):
        return repr(schedule.cron)
    return f"{schedule.cron!r} in {schedule.timezone}"
