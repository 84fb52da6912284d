"""The unmerged adapter, for peft."""
