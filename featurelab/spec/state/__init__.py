"""History features: per-key counts, label rates and recency over past time windows."""
