"""Where a release goes, a folder or a Hub repo, and what is there now."""
