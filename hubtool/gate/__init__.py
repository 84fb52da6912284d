"""The gate, which holds each loader of a release to the truth of its source."""
