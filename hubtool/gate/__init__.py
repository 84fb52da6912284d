"""The gate, which compares each loader of a release with the truth of its source."""
