"""Times whole processes: hubtool, the usual script for the same job, and a plain copy. Run it with `make bench`."""
