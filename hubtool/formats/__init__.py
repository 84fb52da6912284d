"""The exporters, one folder for each format in `release.formats`."""
