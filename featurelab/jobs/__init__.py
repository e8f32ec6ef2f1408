"""Cached jobs, their fingerprints, and the runners that execute them."""
