"""Conversion of input files to typed fields, splits and integer codes."""
