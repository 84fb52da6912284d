"""The version that manifests record. Raise it with any change to the bytes of a release."""

__version__ = "0.4.0"
