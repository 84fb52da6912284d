"""BERT under Google's variable names."""
