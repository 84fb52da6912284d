"""Builds that are larger than the disk: the disk plan, and the cache of a source's byte ranges."""
