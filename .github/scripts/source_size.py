"""How large a locked recipe's sources are, from listings and headers. No weights are downloaded."""

from pathlib import PurePosixPath

import httpx2

from hubtool import HubError, Options
from hubtool.checkpoints.tree import LocalTree
from hubtool.hub.retry import DEFAULT_TIMEOUT_SECONDS, describe_failure
from hubtool.pipeline.job import recipe_for, workspace


def source_size(name):
    recipe = recipe_for(name, Options())
    with workspace(Options()) as fetcher:
        return sum(size_of(source, fetcher) for source in (recipe.source, recipe.base))


def size_of(source, fetcher):
    if source.hub:
        # A repo may hold the same weights in several formats, and the pins say which are used.
        files, pinned = fetcher.snapshot(source).files.values(), set(source.files.values())
        return sum(file.size for file in files if not pinned or file.sha256 in pinned)
    if source.url:
        return size_behind(source.url)
    if source.path and source.path.is_file():
        return source.path.stat().st_size
    if source.path:
        tree, pinned = LocalTree(source.path), {PurePosixPath(name).name for name in source.files}
        return sum(path.stat().st_size for path in tree.fetch(tree.names).values() if path.name in pinned)
    return 0


def size_behind(url):
    """Not by HEAD, which a signed link refuses. The body is never read."""
    try:
        with httpx2.stream("GET", url, follow_redirects=True, timeout=DEFAULT_TIMEOUT_SECONDS) as response:
            return int(response.raise_for_status().headers.get("Content-Length", 0))
    except httpx2.HTTPError as error:
        raise HubError(f"Its link failed ({describe_failure(error)}).") from None
