"""How a plan becomes the files of a release or an export."""
