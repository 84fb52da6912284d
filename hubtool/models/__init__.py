"""What any transformers model needs, adapter or not: its layout, inputs, settings, side files and card facts."""
