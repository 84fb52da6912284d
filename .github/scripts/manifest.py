"""Usage: manifest.py REPO[@COMMIT] FILE

Copies a release's manifest from the Hub to FILE, and prints, for $GITHUB_OUTPUT, its commit and the tag of the hubtool
that made it.
"""

import shutil
import sys

from hubtool import HubtoolError
from hubtool.checkpoints.tree import fetch_one
from hubtool.pipeline.releases import find_release
from hubtool.release.manifest import MANIFEST_NAME


def main(release, copy):
    found = find_release(release, None, offline=False)
    version = found.listing.require_manifest().hubtool  # checked, so it is only digits, letters and dots
    shutil.copyfile(fetch_one(found.tree, MANIFEST_NAME), copy)
    print(f"commit={found.commit}\ntag=v{version}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except HubtoolError as error:
        sys.exit(str(error))
