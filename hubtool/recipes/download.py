"""Downloads a URL into the cache, and checks the copy each time it is used. No token goes with the request."""

import hashlib
from pathlib import Path

import httpx2

from hubtool.common.cache import cache_folder, cache_key, exclusive
from hubtool.common.errors import CheckFailed, HubError
from hubtool.common.files import CHUNK_BYTES, sha256_of
from hubtool.common.progress import log, step
from hubtool.common.resources import require_disk
from hubtool.hub import retry
from hubtool.hub.names import file_name, public_url

_ATTEMPTS = 3


def download(url: str, sha256_start: str, *, offline: bool, again: bool = False) -> Path:
    """Returns the cached file, downloading it if need be. `sha256_start` is as much of its hash as is known."""
    path = cache_folder(f"downloads/{cache_key(url)}") / file_name(url)
    hash_file = path.with_name(f"{path.name}.sha256")
    with exclusive(public_url(url)):
        if path.exists():
            sha256 = sha256_of(path)
            if not again and hash_file.exists() and hash_file.read_text() == sha256 and sha256.startswith(sha256_start):
                return path
            log.warning(f"The cached {path.name} is corrupt or outdated, and was dropped.")
            path.unlink()
        if offline:
            raise HubError(f"{path.name} is not in the cache, and the network is switched off. {_advice(url)}")
        for _ in range(2):
            sha256 = _transfer_with_retries(url, path)
            if sha256.startswith(sha256_start):
                hash_file.write_text(sha256)
                return path
            path.unlink()
    raise CheckFailed(
        f"{public_url(url)} has the sha256 {sha256}, not {sha256_start}. If it changed on purpose, update the recipe."
    )


def _advice(url: str) -> str:
    name = file_name(url)
    return f"Fetch {public_url(url)} by hand or from a mirror, and run the same command with: --source path/to/{name}"


def _transfer_with_retries(url: str, path: Path) -> str:
    try:
        return retry.with_retries(f"download {path.name}", lambda: _transfer(url, path), _ATTEMPTS)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        failure = f"Could not download {public_url(url)} ({retry.describe_failure(error)})."
        raise HubError(f"{failure} {_advice(url)}") from None


def _transfer(url: str, path: Path) -> str:
    digest, partial = hashlib.sha256(), path.with_name(f"{path.name}.part")
    timeout = retry.stated_timeout() or retry.DEFAULT_TIMEOUT_SECONDS
    try:
        with httpx2.stream("GET", url, follow_redirects=True, timeout=timeout) as response:
            response.raise_for_status()
            if response.headers.get("Content-Type", "").startswith("text/html"):
                raise HubError(f"{public_url(url)} gives a web page, not the file. {_advice(url)}")
            size = int(response.headers.get("Content-Length", 0))
            require_disk(path.parent, size, f"Downloading {path.name}")
            with step(f"Downloading {path.name}", size or None) as advance, partial.open("wb") as file:
                for chunk in response.iter_bytes(CHUNK_BYTES):
                    digest.update(chunk)
                    advance(file.write(chunk))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return digest.hexdigest()
