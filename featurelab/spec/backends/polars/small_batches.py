"""Evaluate a spec on a small table, without the fixed cost of a Polars join for each node."""

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
import pyarrow as pa

from featurelab.spec import ops
from featurelab.spec.aliases import normalize_keys
from featurelab.spec.backends.hash_index import KeyIndex, TextIndex
from featurelab.spec.backends.polars.evaluation import evaluate_nodes
from featurelab.spec.backends.polars.kernels import validate_raw_input
from featurelab.spec.backends.polars.lookups import gather_outputs
from featurelab.spec.codes import UNSEEN
from featurelab.spec.graph import find_dependents
from featurelab.spec.scalars import EXPONENT_TEXT
from featurelab.spec.values import get_text_converter

if TYPE_CHECKING:
    from featurelab.spec.cross_spec import CrossSpec

DENORMALIZED_TEXT = r"\.0|\\N"  # `convert_to_text` changes only such text
IRREGULAR_TEXT = f"{DENORMALIZED_TEXT}|^{EXPONENT_TEXT}$"


class SmallBatchProgram:
    """A program that encodes all categorical fields without a pattern in one hash lookup.

    The table lookups on their codes run as a second hash lookup. All other nodes are evaluated by
    their kernels.
    """

    def __init__(self, spec: "CrossSpec", key_index: KeyIndex) -> None:
        self._names = list(spec.sizes)
        self._roots = [feature.node for feature in spec.crosses]
        self._to_text = get_text_converter(spec.format_version)
        self._categories = [
            field for field in spec.fields if type(field) is ops.Categorize and not field.pattern
        ]
        vocabularies = [self._normalize_vocabulary(field) for field in self._categories]
        self._text_index = TextIndex(vocabularies) if vocabularies else None

        self._key_index = key_index
        dependent_nodes = find_dependents(spec.nodes, key_index.lookups)
        self._lookups = [
            (
                lookup_index,
                lookup,
                lookup.inputs[-1] if isinstance(lookup, ops.FoldLookup) else None,
            )
            for lookup_index, lookup in enumerate(key_index.lookups)
            if lookup.kind is ops.Kind.CODE and lookup not in dependent_nodes
        ]
        self._key_nodes = list(
            dict.fromkeys(node for _, lookup, _ in self._lookups for node in lookup.key_nodes)
        )
        self._key_rows = [key_index.key_nodes.index(node) for node in self._key_nodes]

    def _normalize_vocabulary(self, field: ops.Categorize) -> pl.DataFrame:
        """Return the rows of `field.vocabulary` that are invariant under normalization.

        A match with such a row needs no second lookup.
        """
        vocabulary = field.vocabulary_with_missing
        values = vocabulary["value"]
        null_row = vocabulary.head(1).with_columns(value=pl.lit(None, pl.String))
        return null_row.vstack(vocabulary.filter(self._to_text(values).fill_null("") == values))

    def compute_features(self, frame: pl.DataFrame) -> pl.DataFrame:
        row_count = len(frame)
        node_cache: dict[ops.Op, Any] = {}
        if self._text_index:
            category_codes = self._categorize_columns(frame, self._text_index)
            node_cache.update(zip(self._categories, category_codes, strict=True))
        if self._lookups:
            key_codes = np.zeros((len(self._key_index.key_nodes), row_count), np.int32)
            key_codes[self._key_rows] = evaluate_nodes(self._key_nodes, frame, node_cache)
            table_rows = self._key_index.find_keys(key_codes)
            for lookup_index, lookup, fold_node in self._lookups:
                fold_assignment = (
                    evaluate_nodes([fold_node], frame, node_cache)[0] if fold_node else None
                )
                node_cache[lookup] = gather_outputs(
                    lookup.table, table_rows[lookup_index], fold_assignment
                )
        flat_outputs = pa.array(
            np.concatenate(evaluate_nodes(self._roots, frame, node_cache)), pa.int32()
        )
        output_columns = [
            flat_outputs.slice(start_index, row_count)
            for start_index in range(0, len(flat_outputs), row_count)
        ]
        return pl.Series(pa.StructArray.from_arrays(output_columns, self._names)).struct.unnest()

    def _categorize_columns(self, frame: pl.DataFrame, text_index: TextIndex) -> Any:
        """Return the codes of `frame` for each categorical field that has no pattern."""
        concatenated_texts = pl.Series("text", [], pl.String)
        for field in self._categories:
            column = frame.get_column(column_name := field.column)
            if field.value_type in ("numbers", "times"):
                validate_raw_input(field, column, column_name)
                column = normalize_keys(self._to_text(column), field.value_type)
            elif (dtype := column.dtype) != pl.String:
                if dtype.is_integer():
                    column = column.cast(pl.String)
                else:
                    validate_raw_input(field, column, column_name)
                    column = self._to_text(column)
            concatenated_texts.append(column)
        codes = text_index.find_codes(concatenated_texts := concatenated_texts.rechunk())
        unseen_texts = concatenated_texts[np.flatnonzero(codes == UNSEEN).astype(np.uint32)]
        if len(unseen_texts) and unseen_texts.str.contains(IRREGULAR_TEXT).any():
            if unseen_texts.str.contains(EXPONENT_TEXT).any():
                return evaluate_nodes(self._categories, frame)
            return text_index.find_codes(self._to_text(concatenated_texts))
        return codes
