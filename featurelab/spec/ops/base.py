"""The base classes of operators, and the types of their values."""

from abc import abstractmethod
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Self

import polars as pl
import pydantic
from pydantic import AfterValidator, BaseModel, ConfigDict

MAX_CODE = 2**30
MAX_DEPTH = 32  # of a node, in operators from an input column
OP_TYPES: dict[str, type["Op"]] = {}


def require_condition(condition: Any, message: str) -> None:
    """Raise ValueError with `message` unless `condition` is true."""
    if not condition:
        raise ValueError(message)


def validate_increasing(values: tuple[Any, ...]) -> tuple[Any, ...]:
    require_condition(
        all(previous_value < current_value for previous_value, current_value in pairwise(values)),
        f"must be strictly increasing, got {values!r:.80}",
    )
    return values


# An integer is not converted, since a digest covers a number's JSON text.
Real = float | Annotated[int, pydantic.Field(ge=-(2**53), le=2**53)]
Edges = Annotated[tuple[Real, ...], AfterValidator(validate_increasing)]  # inclusive upper bounds


class Kind(StrEnum):
    RAW = "raw"  # an input column, of any type
    NUMBER = "number"  # a 64-bit float, or missing
    TIME = "time"  # integer seconds since 1970, in UTC or local time, or missing
    LOCAL_TIME = "local time"  # integer seconds since 1970 in local time, or missing
    CODE = "code"  # an integer in `range(size)`
    CODE_LIST = "code list"  # such an integer for each element of a list
    FOLD = "fold"  # one of the `size` output columns of a lookup by fold


@dataclass(frozen=True)
class ValueType:
    kind: Kind
    size: int = 0
    ordered: bool = False  # the codes from FIRST on are buckets in increasing order


class Op(BaseModel):
    """A node of a spec's graph. Its pydantic fields are the keys of its entry in spec.json.

    Nodes with equal parameters and inputs compare equal, and are deduplicated in a graph.
    """

    model_config = ConfigDict(
        frozen=True,
        strict=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,
    )

    name: ClassVar[str]  # the key `op` in spec.json; an abstract class has none
    table_field: ClassVar[str | None] = None  # the field that is stored as a Parquet file

    inputs: tuple["Op", ...]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "name" in vars(cls):
            OP_TYPES[cls.name] = cls

    def model_post_init(self, context: Any) -> None:
        require_condition(
            self.depth <= MAX_DEPTH, f"the graph is deeper than {MAX_DEPTH} operators"
        )
        _ = self.output_type

    @abstractmethod
    def infer_type(self) -> ValueType:
        """Return the output's type. Raise ValueError if an input has the wrong type."""

    def validate_inputs(self, *expected_kinds: Kind) -> None:
        input_kinds = tuple(node.kind for node in self.inputs)
        require_condition(
            input_kinds == expected_kinds,
            f"{self.name} expects the inputs ({', '.join(expected_kinds)}), "
            f"got ({', '.join(input_kinds)})",
        )

    @cached_property
    def output_type(self) -> ValueType:
        return self.infer_type()

    @property
    def kind(self) -> Kind:
        return self.output_type.kind

    @property
    def size(self) -> int:
        return self.output_type.size

    @cached_property
    def depth(self) -> int:
        return max((node.depth + 1 for node in self.inputs), default=0)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The input columns that the node depends on."""
        return tuple(dict.fromkeys(column for node in self.inputs for column in node.columns))

    @property
    def lossy_float_bits(self) -> int:
        """The maximum bit width at which a possibly rounded float input is rejected; 0 if none."""
        return 0

    def dump_parameters(self) -> dict[str, Any]:
        """Return a dict of the fields as JSON values, excluding `inputs` and the table."""
        return self.model_dump(mode="json", exclude={"inputs", self.table_field or "inputs"})

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy of the node with the field values in `changes`."""
        field_values = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**(field_values | changes))


class FittedOp(Op):
    """A node with fitted edges or a fitted table.

    It is compared by identity, so that a refresh can replace an individual node.
    """

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def validate_data(self) -> None:
        """Raise ValueError on invalid fitted data. This slow check runs when a spec is loaded."""


class TableOp(FittedOp):
    """A node whose field named by `table_field` is stored as a Parquet file, if it is not None."""

    table_prefix: ClassVar[str]  # of the file's name

    @property
    def has_table(self) -> bool:
        return getattr(self, str(self.table_field)) is not None

    @abstractmethod
    def to_frame(self) -> pl.DataFrame:
        """Return `table_field` as a frame with the schema of its Parquet file."""

    @classmethod
    @abstractmethod
    def parse_frame(cls, frame: pl.DataFrame) -> Any:
        """Return the value of the `table_field` field, parsed from `frame`.

        Raise ValueError if `frame` has an invalid schema.
        """

    @abstractmethod
    def hash_table(self) -> bytes:
        """Return the SHA-256 digest of the table's values, independent of the Parquet writer."""


class Input(Op):
    """A source node that reads the input column named `column`."""

    name = "input"
    inputs: tuple[()] = ()
    column: str

    def infer_type(self) -> ValueType:
        return ValueType(Kind.RAW)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)


def create_inputs(*columns: str) -> tuple[Input, ...]:
    return tuple(Input(column=column) for column in columns)
