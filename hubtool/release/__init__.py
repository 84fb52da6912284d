"""A release's manifest, its verification record, and the kinds of file in it."""
