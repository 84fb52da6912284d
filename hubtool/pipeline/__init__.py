"""The commands as functions, and the steps of a build. Start at `build.py`."""
