"""BERT and its relatives: one encoder, described by data. docs/adding-a-family.md walks through one of them."""
