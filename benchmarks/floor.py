"""Reads, hashes and writes the same bytes, and does nothing else: floor.py FOLDER OUT"""

import hashlib
import mmap
import sys
from pathlib import Path

source, out = map(Path, sys.argv[1:])
out.mkdir()
chunk = memoryview(mmap.mmap(-1, 1 << 20))  # aligned to a page, as in `sha256_of`
for path in filter(Path.is_file, source.iterdir()):
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as old, (out / path.name).open("wb", buffering=0) as new:
        while count := old.readinto(chunk):
            digest.update(chunk[:count])
            new.write(chunk[:count])
