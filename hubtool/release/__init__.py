"""A release: its manifest, its card, and the folders and repos that hold one."""
