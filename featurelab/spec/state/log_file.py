"""The mapping from a log's rows to its partition files."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class LogFile:
    """One file of a log, or one partition of a table."""

    rows: range  # its row indices in the log
    series: str  # equal for files that differ only in their date, such as those of one region
    hash_full_rows: Callable[[], np.ndarray]  # returns a uint64 hash of all columns per row

    @property
    def row_slice(self) -> slice:
        return slice(self.rows.start, self.rows.stop)
