"""The entry point of `python -m featurelab`."""

from featurelab.cli import main

raise SystemExit(main())
