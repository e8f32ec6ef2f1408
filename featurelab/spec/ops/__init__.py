"""The operators of a spec's graph. They contain no execution code: each backend compiles them."""

from featurelab.spec.ops.base import FittedOp, Input, Kind, Op, TableOp, ValueType, create_inputs
from featurelab.spec.ops.fields import (
    Bucketize,
    BucketizeTime,
    Buckets,
    Categorize,
    CategorizeList,
    Field,
    is_derived,
    is_list,
)
from featurelab.spec.ops.folds import Fold, FoldByCode, FoldByRow, HashList
from featurelab.spec.ops.lookups import (
    BucketLookup,
    FoldLookup,
    IdLookup,
    Lookup,
    Pool,
    WindowLookup,
)
from featurelab.spec.ops.scalar import (
    Age,
    Hour,
    ListContains,
    ListLength,
    ListParser,
    LocalTime,
    ParseNumber,
    ParseTime,
    Weekday,
)
from featurelab.spec.ops.table import LookupTable

__all__ = [
    "Age",
    "BucketLookup",
    "Bucketize",
    "BucketizeTime",
    "Buckets",
    "Categorize",
    "CategorizeList",
    "Field",
    "FittedOp",
    "Fold",
    "FoldByCode",
    "FoldByRow",
    "FoldLookup",
    "HashList",
    "Hour",
    "IdLookup",
    "Input",
    "Kind",
    "ListContains",
    "ListLength",
    "ListParser",
    "LocalTime",
    "Lookup",
    "LookupTable",
    "Op",
    "ParseNumber",
    "ParseTime",
    "Pool",
    "TableOp",
    "ValueType",
    "Weekday",
    "WindowLookup",
    "create_inputs",
    "is_derived",
    "is_list",
]
