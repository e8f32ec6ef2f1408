"""The `featurelab` command."""

from featurelab.cli.arguments import main

__all__ = ["main"]
