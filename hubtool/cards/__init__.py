"""The model card: what it says, how it is rendered, and how people's edits to it are kept."""
