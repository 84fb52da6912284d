"""Parses JSON, YAML and TOML that other people wrote, and refuses a small file that would grow without bounds.

Each function raises ValueError, whose text ends a sentence about the file.
"""

import json
import re
import tomllib
from typing import Any

MAX_DEPTH, MAX_YAML_VALUES = 64, 200_000
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, which is the limit"
# tomllib takes time and memory in the square of a key's dots, before any result could be checked.
_LONG_DOTTED_KEY = re.compile(rf"""(?<![\w-])(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}""")


def parse_json(text: str) -> Any:
    try:
        return within_depth(json.loads(text))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def parse_toml(text: str) -> dict[str, Any]:
    if _LONG_DOTTED_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        return dict(within_depth(tomllib.loads(text)))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def within_depth(value: Any) -> Any:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        inner = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for children in inner for child in children if type(child) in (dict, list)]
    if level:
        raise ValueError(_TOO_DEEP)
    return value


def check_yaml_size(text: str) -> None:
    """Raises if the YAML is too deep, or has too many values once each alias is replaced by what it names."""
    import yaml

    total, sizes, open_collections = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                open_collections.append((event.anchor, total))
                sizes[event.anchor] = MAX_YAML_VALUES  # until it ends, an alias of it would hold itself
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, start = open_collections.pop()
                sizes[anchor] = total - start
            total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if len(open_collections) > MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            if total > MAX_YAML_VALUES:
                raise ValueError(f"with its aliases it holds more than {MAX_YAML_VALUES:,} values, which is the limit")
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
