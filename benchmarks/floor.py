"""Reads, hashes and writes the same bytes, and does nothing else: floor.py FOLDER OUT"""

import hashlib
import sys
from pathlib import Path

source, out = map(Path, sys.argv[1:])
out.mkdir()
chunk = memoryview(bytearray(1 << 20))
for path in filter(Path.is_file, source.iterdir()):
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as old, (out / path.name).open("wb", buffering=0) as new:
        while count := old.readinto(chunk):
            digest.update(chunk[:count])
            new.write(chunk[:count])
