"""Turns `hubtool list --json` into a job matrix, as a line for $GITHUB_OUTPUT.

RECIPES picks some by name. A recipe goes to REPO, else to its own `repo`, else to NAMESPACE/NAME.
"""

import json
import os
import subprocess
import sys
from pathlib import Path


def main() -> None:
    listing = subprocess.run([sys.executable, "-P", "-m", "hubtool", "list", "--json"], stdout=subprocess.PIPE)
    if listing.returncode:
        sys.exit(listing.returncode)
    known = {recipe["name"]: recipe for recipe in json.loads(listing.stdout)["recipes"]}
    names = os.environ.get("RECIPES", "").replace(",", " ").split() or list(known)
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"There is no recipe {unknown[0]!r}. Choose from {', '.join(known)}.")

    namespace, matrix = os.environ.get("NAMESPACE"), []
    for name in dict.fromkeys(names):
        recipe = known[name]
        repo = os.environ.get("REPO") or recipe["repo"] or (f"{namespace}/{name}" if namespace else "")
        if not repo and os.environ.get("NEEDS_REPO") == "true":
            sys.exit(f"{name} has no destination. Give it a `repo`, or see docs/ci.md in hubtool for the other ways.")
        source = Path(recipe["source"] or "")
        local_source = os.path.relpath(source) if source.is_absolute() else ""
        matrix.append({"name": name, "extra": recipe["extra"], "repo": repo, "local_source": local_source})
    print(f"recipes={json.dumps(matrix)}")


if __name__ == "__main__":
    main()
