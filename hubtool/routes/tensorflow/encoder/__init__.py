"""BERT and its relatives: one encoder, described by data. See docs/reference/adding-a-family.md."""
