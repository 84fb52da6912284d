"""Scores models on the user's own samples."""
