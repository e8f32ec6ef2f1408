"""The five networks and their trainer."""
