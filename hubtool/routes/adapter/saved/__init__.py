"""What peft saved: its config, its files and tensors, and the base that it names."""
