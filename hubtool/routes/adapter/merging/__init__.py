"""The streamed merge, which needs no framework."""
