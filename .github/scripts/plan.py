"""Turns `hubtool list --json` into job matrices, as lines for $GITHUB_OUTPUT. It needs only the core install.

RECIPES picks some by name. A recipe goes to REPO, else to its own `repo`, else to NAMESPACE/NAME. It is large if its
sources are over the size STREAM_OVER. FORMAT overrides its formats.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from source_size import source_size

from hubtool import HubtoolError, Options
from hubtool.common.text import format_size, parse_size
from hubtool.pipeline.job import recipe_for
from hubtool.release.formats import FORMATS, formats_in, place_of, with_suffix

# With the frameworks and a release of twice the size, this fills a runner's 14 GB.
DEFAULT_STREAM_OVER = "3GB"
X86, ARM = "ubuntu-24.04", "ubuntu-24.04-arm"


def chosen_recipes():
    listing = subprocess.run([sys.executable, "-P", "-m", "hubtool", "list", "--json"], stdout=subprocess.PIPE)
    if listing.returncode:
        sys.exit(listing.returncode)
    result = json.loads(listing.stdout)
    known = {recipe["name"]: recipe for recipe in result["recipes"]}
    broken = result["broken"]
    names = os.environ.get("RECIPES", "").replace(",", " ").split() or [*known, *broken]
    for name in names:
        if name in broken:
            sys.exit(broken[name])
        if name not in known:
            sys.exit(f"There is no recipe {name!r}. Choose from {', '.join(known)}.")
    return [with_formats(known[name], os.environ.get("FORMAT")) for name in dict.fromkeys(names)]


def with_formats(recipe, formats):
    if not formats:
        return recipe
    try:
        changed = recipe_for(recipe["name"], Options(format=formats))
        extras = [FORMATS[format].extra for format in formats_in(changed.format)]
    except HubtoolError as error:
        sys.exit(str(error))
    extra = ",".join(dict.fromkeys([*recipe["extra"].split(","), *filter(None, extras)]))
    return recipe | {"format": changed.format, "repo": changed.repo, "extra": extra}


def destination(recipe):
    """With several formats, this is the name that each release adds its suffix to."""
    namespace, formats = os.environ.get("NAMESPACE"), formats_in(recipe["format"])
    name = with_suffix(recipe["name"], formats[0], formats) if len(formats) == 1 else recipe["name"]
    repo = os.environ.get("REPO") or recipe["repo"] or (f"{namespace}/{name}" if namespace else "")
    if not repo and os.environ.get("NEEDS_REPO") == "true":
        sys.exit(f"{recipe['name']} has no destination. Give it a `repo`, or see hubtool's docs/guides/ci.md.")
    return repo


def is_large(recipe):
    """A recipe that cannot be sized goes to a job of its own, where it fails without holding the others back."""
    try:
        limit = parse_size(os.environ.get("STREAM_OVER") or DEFAULT_STREAM_OVER)
    except ValueError as error:
        sys.exit(f"The size to stream over: {error}.")
    try:
        size = source_size(recipe["name"]) if recipe["pinned"] else 0
    except HubtoolError as error:
        print(f"{recipe['name']} is taken to be small, because its size is unknown. {error}", file=sys.stderr)
        return False
    if size > limit:
        note = f"{recipe['name']} has {format_size(size)} of sources, so it is built only while it is published."
        with Path(os.environ["GITHUB_STEP_SUMMARY"]).open("a", encoding="utf-8") as summary:
            print(f"    {note}\n", file=summary)
    return size > limit


def job_for(recipe):
    source, formats, repo = Path(recipe["source"] or ""), formats_in(recipe["format"]), destination(recipe)
    releases = [f"{place_of('release', format, formats)}:{place_of(repo, format, formats)}" for format in formats]
    return {
        "name": recipe["name"],
        "extra": recipe["extra"],
        "llama": any("llama.cpp" in FORMATS[format].programs for format in formats),
        "whisper": any("whisper.cpp" in FORMATS[format].programs for format in formats),
        "repo": repo,
        "releases": " ".join(releases),  # each as FOLDER:REPO
        "local_source": os.path.relpath(source) if source.is_absolute() else "",
        "large": is_large(recipe),
    }


def main():
    jobs = [job_for(recipe) for recipe in chosen_recipes()]
    if len(jobs) > 1 and os.environ.get("REPO"):
        sys.exit("`to` names one repo, and there are several recipes. Give each recipe its own `repo`.")
    single = [job | {"repo": release.partition(":")[2]} for job in jobs for release in job["releases"].split()]
    matrices = {
        "recipes": jobs,
        "small": [job for job in jobs if not job["large"]],
        "large": [job for job in jobs if job["large"]],
        # GitHub's Arm runners have no conda to install llama.cpp or whisper.cpp with.
        "rebuilds": [
            job | {"os": system}
            for job in single
            for system in ([X86] if job["llama"] or job["whisper"] else [X86, ARM])
        ],
    }
    for name, matrix in matrices.items():
        print(f"{name}={json.dumps(matrix)}")
    extras = dict.fromkeys(extra for job in jobs for extra in job["extra"].split(","))
    tools = {program: any(job[program] for job in jobs) for program in ("llama", "whisper")}
    print(f"tools={json.dumps(tools | {'extra': ','.join(extras)})}")


if __name__ == "__main__":
    main()
