"""Recipes: their schema, the built-in ones, fetching their sources, and the lock file."""
