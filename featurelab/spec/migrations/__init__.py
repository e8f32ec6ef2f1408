"""Convert formats 1 and 2 to and from the operator graph, and compute their digests."""
