"""Image models with an architecture of torchvision or of timm."""
