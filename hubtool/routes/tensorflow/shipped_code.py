"""The code that goes into releases, and the rule for running a release's copy of it."""

from pathlib import Path

from hubtool.common.errors import InputError
from hubtool.common.files import read_json

_FOLDER = Path(__file__).parent / "shipped"


def packaged(reference: str) -> dict[str, bytes]:
    """Returns the name and content of the file that an `auto_map` reference, `module.Class`, points to."""
    name = f"{reference.partition('.')[0]}.py"
    return {name: (_FOLDER / name).read_text(encoding="utf-8").encode()}  # the same line ends on every system


def has_code_to_run(folder: Path, config_name: str, *, trusted: bool) -> bool:
    """Whether the config names code. Raises if that is not hubtool's own and the user has not vouched for it."""
    auto_map = read_json(folder / config_name).get("auto_map") if (folder / config_name).exists() else None
    entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    references = [item for entry in entries for item in (entry if isinstance(entry, list) else [entry]) if item]
    ours = {path.stem for path in _FOLDER.glob("*_*.py")}
    for reference in map(str, references):
        module = reference.rpartition(".")[0]
        copy = folder / f"{module}.py"
        if not trusted and not (module in ours and copy.is_file() and copy.read_bytes() == packaged(module)[copy.name]):
            raise InputError(
                f"{config_name} names the code {reference}, which is not this hubtool's own copy. "
                "Read it, then pass --trust-remote-code to let the check run it."
            )
    return bool(references)
