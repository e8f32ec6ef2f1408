"""The status of a spec's history state, which every export includes for monitoring."""

from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.state.history import History


def get_stale_time(history: History) -> int:
    """Return the epoch second from which `transform` warns that `history` is stale."""
    return int(history.time_guard.edges[-1]) + 1


def describe_state(spec: CrossSpec) -> dict[str, str]:
    """Return a dict with the digest, lineage, cutoff and stale time of `spec`.

    The times are in ISO 8601 format. The dict is empty if `spec` has no history.
    """
    if not (history := spec.history):
        return {}
    return {
        "spec_digest": spec.digest,
        "spec_lineage": spec.lineage,
        "cutoff": history.to_datetime(history.cutoff).isoformat(),
        "stale_from": history.to_datetime(get_stale_time(history)).isoformat(),
    }
