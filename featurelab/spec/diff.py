"""Compare the features of two specs."""

from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.feature import Feature
from featurelab.spec.titles import describe_variant, format_title


def diff_specs(old_spec: CrossSpec, new_spec: CrossSpec) -> list[dict[str, str]]:
    """Return one dict per feature that compares it between `old_spec` and `new_spec`.

    Features are matched by their field names and variant.
    """
    old_features, new_features = (
        {
            frozenset([*feature.field_names, describe_variant(spec, feature)]): feature
            for feature in spec.crosses
        }
        for spec in (old_spec, new_spec)
    )

    def format_feature(spec: CrossSpec, feature: Feature | None) -> tuple[str, ...]:
        if feature is None:
            return ()
        unseen_fraction = spec.unseen_shares["crosses"][feature.name]
        return (
            format_title(spec, feature),
            feature.encoding,
            f"{feature.key_count:,}",
            f"{unseen_fraction:.1%}",
        )

    diff_rows = []
    for feature_key in new_features | old_features:
        descriptions = [
            description
            for description in (
                format_feature(old_spec, old_features.get(feature_key)),
                format_feature(new_spec, new_features.get(feature_key)),
            )
            if description
        ]
        feature_title, encoding, key_count, unseen_percentage = (
            " → ".join(dict.fromkeys(attribute_values))
            for attribute_values in zip(*descriptions, strict=True)
        )
        change_type = (
            "kept" if len(descriptions) == 2 else "in" if feature_key in new_features else "out"
        )
        diff_rows.append(
            {
                "cross": feature_title,
                "change": change_type,
                "encoding": encoding,
                "keys": key_count,
                "unseen": unseen_percentage,
            }
        )
    return diff_rows
