"""Compares what each runtime computes from a release with what the reference model computes."""
