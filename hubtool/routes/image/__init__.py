"""Image classifiers with a torchvision architecture."""
