"""Sharded safetensors, for transformers, timm and torchvision."""
