"""Usage: each.py SCRIPT

Runs one of the scripts beside this one for each recipe in JOBS, a matrix from plan.py. A recipe that fails is added to
$RUNNER_TEMP/failed, and later steps skip it, so that it does not hold the others back.
"""

import json
import os
import subprocess
import sys
from pathlib import Path


def main(script):
    temporary = Path(os.environ["RUNNER_TEMP"])
    failed = temporary / "failed"
    for job in json.loads(os.environ["JOBS"]):
        if failed.exists() and job["name"] in failed.read_text().splitlines():
            continue
        own = {"RECIPE": job["name"], "REPO": job["repo"], "RELEASES": job["releases"]}
        own["RELEASES_FOLDER"] = str(temporary / "releases" / job["name"])
        if subprocess.run([Path(__file__).with_name(script)], env=os.environ | own).returncode:
            with failed.open("a") as file:
                print(job["name"], file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
