"""The lazy tensor and its few operations."""
