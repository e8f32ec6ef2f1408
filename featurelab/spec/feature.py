"""A feature: a named output of a spec's graph."""

from dataclasses import dataclass
from functools import cached_property

from featurelab.catalog import FAMILIES, KEY_FAMILIES
from featurelab.spec.graph import find_fields, list_columns
from featurelab.spec.ops import Field, FoldLookup, IdLookup, Kind, Lookup, Op, Pool, WindowLookup
from featurelab.spec.ops.base import require_condition
from featurelab.spec.state.aggregations import Aggregation


@dataclass(frozen=True, eq=False)
class Feature:
    name: str  # of the output column
    node: Op

    def __post_init__(self) -> None:
        output_kind = self.node.kind
        require_condition(
            output_kind is Kind.CODE,
            f"the feature {self.name!r} must be a code, got a {output_kind}",
        )

    @property
    def size(self) -> int:
        """The number of output codes, which lie in `range(size)`."""
        return self.node.size

    @property
    def ordered(self) -> bool:
        return self.node.output_type.ordered

    @cached_property
    def fields(self) -> list[Field]:
        """The fields that form the feature's key."""
        return find_fields(self.node)

    @property
    def field_names(self) -> list[str]:
        """The names of the columns and derived numbers that form the feature's key."""
        return [field.column for field in self.fields]

    @property
    def columns(self) -> list[str]:
        """The input columns that the feature's key depends on."""
        return list_columns(self.fields)

    @property
    def pool(self) -> Pool | None:
        return self.node if isinstance(self.node, Pool) else None

    @property
    def lookup(self) -> Lookup | None:
        """The lookup node that produces the feature or the input of its `pool`, or None."""
        node = self.node.inputs[0] if self.pool else self.node
        return node if isinstance(node, Lookup) else None

    @property
    def encoding(self) -> str:
        return self.lookup.encoding if self.lookup else self.node.name

    @property
    def aggregation(self) -> Aggregation | None:
        """The aggregation of a history feature, or None for any other feature."""
        return self.lookup.aggregation if isinstance(self.lookup, WindowLookup) else None

    @property
    def by_fold(self) -> bool:
        return isinstance(self.lookup, FoldLookup)

    @property
    def key_count(self) -> int:
        return len(self.lookup.table) if self.lookup else 0

    @property
    def used_id_count(self) -> int:
        """The number of ids in use: `size` minus the ids that are reserved for a refresh."""
        return self.key_count + 1 if isinstance(self.node, IdLookup) else self.size

    @property
    def is_monotonic_increasing(self) -> bool:
        """Whether a higher output indicates a higher label rate."""
        if self.aggregation:
            return self.aggregation.is_monotonic_increasing
        return self.encoding in FAMILIES and FAMILIES[self.encoding].is_increasing

    @property
    def has_implicit_encoding(self) -> bool:
        """Whether the feature's name omits its encoding, as for multi-field ids and rates."""
        return self.node is self.lookup and len(self.fields) > 1 and self.encoding in KEY_FAMILIES
