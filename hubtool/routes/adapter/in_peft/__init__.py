"""In a worker: the adapter as peft itself runs and merges it. Only this package uses peft's internals."""
