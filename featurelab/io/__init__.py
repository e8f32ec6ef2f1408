"""Local and object store paths, table readers, and atomic writes."""
