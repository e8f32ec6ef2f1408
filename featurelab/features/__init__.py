"""Feature families. Each family has one module and one entry in `catalog.FAMILIES`."""
