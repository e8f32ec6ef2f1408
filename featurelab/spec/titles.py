"""Format the display title of a feature."""

from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.feature import Feature


def describe_variant(spec: CrossSpec, feature: Feature) -> str:
    """Return the variant part of the title of `feature`, such as `rate over 28d`.

    The encoding is omitted if `feature.has_implicit_encoding` is true.
    """
    variant = "" if feature.has_implicit_encoding else feature.encoding
    if (aggregation := feature.aggregation) and spec.history:
        horizon_text = spec.history.calendar.format_duration(aggregation.horizon)
        variant = f"{aggregation.name} over {horizon_text}"
    return f"{feature.pool.function} {variant}" if feature.pool else variant


def format_title(spec: CrossSpec, feature: Feature) -> str:
    key_title, variant = " × ".join(feature.field_names), describe_variant(spec, feature)
    return f"{key_title}: {variant}" if variant else key_title
