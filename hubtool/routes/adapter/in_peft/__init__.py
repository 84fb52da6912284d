"""In a worker: the adapter as peft itself runs and merges it. Only this package reaches into peft's internals."""
