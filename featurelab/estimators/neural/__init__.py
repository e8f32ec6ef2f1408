"""Neural interaction detectors that depend only on torch and NumPy."""
