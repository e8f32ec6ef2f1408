"""The integer codes that every encoded column reserves."""

from featurelab.spec.scalars import FIRST, MISSING, UNSEEN

__all__ = ["FIRST", "MASKED", "MISSING", "UNSEEN"]
MASKED = -1  # never stored; a model ignores a field with this code, as in MADEX's masks
