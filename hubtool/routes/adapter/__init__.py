"""PEFT adapters, merged into their transformers base model."""
