"""Column names that LightGBM accepts."""

import re
from collections.abc import Sequence

UNSUPPORTED_CHARACTERS = re.compile(r'[",:\[\]{}\r\n]')


def sanitize_column_names(names: Sequence[str]) -> list[str]:
    """Return `names` made unique and free of `UNSUPPORTED_CHARACTERS`.

    As few names as possible are changed. LightGBM replaces spaces with underscores, so `a b` and
    `a_b` are duplicates.
    """
    sanitized_by_name: dict[str, str] = {}
    used_keys: set[str] = set()
    # Names that need no change are assigned first, so that they keep their spelling.
    for name in sorted(
        names, key=lambda name: (bool(UNSUPPORTED_CHARACTERS.search(name)), " " in name)
    ):
        candidate_name = UNSUPPORTED_CHARACTERS.sub("_", name)
        while candidate_name.replace(" ", "_") in used_keys:
            candidate_name += "_"
        used_keys.add(candidate_name.replace(" ", "_"))
        sanitized_by_name[name] = candidate_name
    return [sanitized_by_name[name] for name in names]
