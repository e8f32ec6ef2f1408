"""The serving package: the spec, its backends and its exports. It needs no training library."""
