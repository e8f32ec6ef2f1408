"""The single-row backend, which generates a Python function that depends only on `scalars.py`."""
