"""A card's YAML: reads it as the Hub does, and changes it in place, so that the rest stays as it was typed.

ruamel.yaml gives the position of every value. Writing its tree back would change spacing and indentation, so only the
text of the values that change is replaced.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from hubtool.common.errors import InputError, summary_of
from hubtool.common.nesting import check_yaml_size

# Their values are names, so `1.10` and `0123` mean that very text.
_NAME_KEYS = ("tags", "language", "datasets", "metrics", "license", "license_name", "base_model")
_EMPTY: tuple[object, ...] = (None, "", [])


def words(value: object) -> list[str]:
    """Returns a metadata value, which may be one string or a list, as a list of strings."""
    return [word for word in (value if isinstance(value, list) else [value]) if isinstance(word, str) and word]


def as_yaml(metadata: Mapping[str, Any]) -> str:
    """Returns new YAML. PyYAML quotes what older readers would misread, such as Norwegian's `no`."""
    return yaml.safe_dump(dict(metadata), sort_keys=False, allow_unicode=True, width=1 << 30, line_break="\n")


def read_metadata(text: str) -> dict[str, Any] | None:
    """Returns the values, by YAML 1.2, or None if they are not a table. Raises ValueError, as for a repeated key."""
    try:
        check_yaml_size(text)
        values = _reader().load(text)
        nodes = {str(key.value): value for key, value in _pairs(text)}
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(summary_of(ValueError(str(error).partition("\n\nTo suppress")[0]))) from None
    if not isinstance(values, dict | None):
        return None
    metadata = {str(key): value for key, value in (values or {}).items()}
    for key in nodes.keys() & set(_NAME_KEYS):
        if isinstance(node := nodes[key], SequenceNode):
            metadata[key] = list(map(_as_name, metadata[key], node.value))
        else:
            metadata[key] = _as_name(metadata[key], node)
    return metadata


def rewritten(typed: str, metadata: Mapping[str, Any], others: Sequence[str] = (), outdated: str = "") -> str:
    """Returns `typed`, changed to hold `metadata`. New keys and comments are copied from `others`, if they have them.

    A comment that is in `outdated` is not copied, since whoever typed `typed` has deleted it.
    """
    entries, ending = _entries(typed)
    elsewhere = [entry for text in others for entry in _entries(text)[0]]
    parts = []
    for entry in entries:
        if entry.holds(metadata.get(entry.key)):
            parts.append(entry.text)
        else:
            parts.append(entry.changed(metadata[entry.key]) if entry.key in metadata else entry.comments())
    for key in (key for key in metadata if key not in {entry.key for entry in entries}):
        copies = (entry.text for entry in elsewhere if entry.key == key and entry.holds(metadata[key]))
        parts.append(next(copies, as_yaml({key: metadata[key]})))
    result = "".join(parts) + ending
    if not _holds(result, metadata):
        raise InputError(
            "hubtool cannot update the card's YAML metadata and keep its layout. Put each key at the start of a line "
            "of its own, with no & or * references."
        )
    known = {*_comments_in(result), *_comments_in(outdated)}
    return result + "".join(dict.fromkeys(c for text in others for c in _comments_in(text) if c not in known))


@dataclass(frozen=True)
class _Entry:
    """One key of the metadata, with the comments above it and on its lines."""

    key: str
    value: Any
    source: str
    start: int
    end: int
    node: Any

    @property
    def text(self) -> str:
        return self.source[self.start : self.end]

    def holds(self, value: Any) -> bool:
        return _means_the_same(self.key, self.value, value)

    def comments(self) -> str:
        return "".join(_comments_in(self.source, self.start, self.end))

    def changed(self, value: Any) -> str:
        node, first = self.node, self.node.start_mark.index
        before, after = self.source[self.start : first], self.source[node.end_mark.index : self.end]
        if isinstance(node, ScalarNode) and node.value and node.style not in ("|", ">") and isinstance(value, str):
            return f"{before}{_inline(value)}{after}"
        if (
            isinstance(node, SequenceNode)
            and node.value
            and value
            and value == words(value)
            and self.value == words(self.value)
        ):
            return self._with_items(value)
        return self.comments() + as_yaml({self.key: value})

    def _with_items(self, names: list[str]) -> str:
        """Returns a list of names with the unwanted ones taken out, and the new ones after the rest."""
        source, items = self.source, list(zip(self.value, self.node.value, strict=True))
        added = [_inline(name) for name in names if name not in self.value]
        last = items[-1][1].end_mark.index
        if self.node.flow_style:
            text = source[self.start : last] + "".join(f", {name}" for name in added) + source[last : self.end]
            if set(self.value) <= set(names):
                return text
            kept = [source[item.start_mark.index : item.end_mark.index] for name, item in items if name in names]
            opening, closing = self.node.start_mark.index, self.node.end_mark.index
            inside = "".join(_comments_in(source, opening, closing))
            return f"{source[self.start : opening]}[{', '.join(kept + added)}]{source[closing : self.end]}{inside}"
        text, done, dash = "", self.start, ""
        for name, item in items:
            line = source.rfind("\n", 0, item.start_mark.index) + 1
            dash, end = source[line : item.start_mark.index], _end_of_line(source, item)
            text += source[done:line] + (
                source[line:end] if name in names else "".join(_comments_in(source, line, end))
            )
            done = end
        return text + "".join(f"{dash}{name}\n" for name in added)


def _reader() -> YAML:
    return YAML(typ="safe", pure=True)


def _pairs(text: str) -> list[tuple[Node, Node]]:
    root = _reader().compose(text)
    return list(root.value) if isinstance(root, MappingNode) else []


def _as_name(value: Any, node: Node) -> Any:
    return node.value if isinstance(node, ScalarNode) and value is not None else value


def _entries(text: str) -> tuple[list[_Entry], str]:
    """Returns each key's part of the text, and what follows the last."""
    values, entries, start = read_metadata(text) or {}, [], 0
    for key, node in _pairs(text):
        end = max(_end_of_line(text, part) for part in (key, *_leaves(node)))
        entries.append(_Entry(str(key.value), values.get(str(key.value)), text, start, max(start, end), node))
        start = max(start, end)
    return entries, text[start:]


def _leaves(node: Any) -> Iterator[Node]:
    """Yields the scalars and bracketed values. An indented table or list would end only at the next key."""
    if isinstance(node, ScalarNode) or node.flow_style:
        if node.end_mark.index > node.start_mark.index:
            yield node
    else:
        for item in node.value:
            for part in item if isinstance(item, tuple) else [item]:
                yield from _leaves(part)


def _end_of_line(text: str, node: Node) -> int:
    return text.find("\n", node.end_mark.index - 1) + 1 or len(text)


def _comments_in(text: str, start: int = 0, end: int | None = None) -> list[str]:
    """Returns the comments in a part of the text, each as a line."""
    scalars = [
        range(token.start_mark.index, token.end_mark.index) for token in _reader().scan(text) if token.id == "<scalar>"
    ]
    comments, position = [], start
    for mark in re.finditer("#", text[:end]):
        if mark.start() >= position and not any(mark.start() in span for span in scalars):
            comments.append(text[mark.start() :].partition("\n")[0] + "\n")
            position = mark.start() + len(comments[-1])
    return comments


def _inline(name: str) -> str:
    """Returns a name as YAML that is safe inside brackets, and that no version takes for a number."""
    plain = yaml.safe_dump([name], default_flow_style=True, allow_unicode=True, width=1 << 30).strip()[1:-1]
    return plain if _reader().load(plain) == name else json.dumps(name, ensure_ascii=False)


def _means_the_same(key: str, typed: Any, value: Any) -> bool:
    if typed in _EMPTY and value in _EMPTY:
        return True
    if key in _NAME_KEYS and all(isinstance(each, str) or each == words(each) for each in (typed, value)):
        return set(words(typed)) == set(words(value))
    return bool(typed == value) or repr(typed) == repr(value)  # NaN is not equal to itself


def _holds(text: str, metadata: Mapping[str, Any]) -> bool:
    try:
        found = read_metadata(text) or {}
    except ValueError:
        return False
    return all(_means_the_same(key, found.get(key), metadata.get(key)) for key in {*found, *metadata})
