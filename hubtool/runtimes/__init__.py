"""The libraries that run a safetensors release, one module for each. Other formats have theirs in `formats`."""
