"""Compilers from a spec's operator graph to each execution target."""
