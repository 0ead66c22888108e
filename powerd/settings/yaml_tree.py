"""YAML as a tree that remembers where each value was written.

Scalars stay text, and the model that reads them decides their type. So `22:00`, `no` and `010` mean what they say,
and not what YAML 1.1 makes of them.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from powerd.errors import BadInputError

MAX_BYTES = 4 * 2**20
MAX_VALUES = 300_000
MAX_DEPTH = 40

_NULLS = {"", "~", "null", "Null", "NULL"}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    source: str
    line: int | None = None
    """Of its key, if it has one."""

    @property
    def place(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"

    @property
    def entries(self) -> "dict[str, Node]":
        return self.value if isinstance(self.value, dict) else {}

    @property
    def items(self) -> "list[Node]":
        return self.value if isinstance(self.value, list) else []

    def holding(self, value: "str | list[Node] | dict[str, Node] | None") -> Self:
        return type(self)(value, self.source, self.line)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        return [child.plain() for child in self.value] if isinstance(self.value, list) else self.value


def shown_key(key: str) -> str:
    """A key without whatever a missing space joined to it, as in `password:secret`."""
    return re.sub(r"(?s)([:=\s]).+", r"\1...", key)[:80]


def scalar(text: str) -> str | None:
    return None if text in _NULLS else text


def read_tree(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise BadInputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))  # YAML and JSON name their encoding in the same way
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    return parse_tree(text, str(path))


def parse_tree(text: str, source: str, *, numbered: bool = True) -> Node:
    """Errors quote nothing from the text, which may hold a password."""
    text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
    text = re.sub(r"(?m)^[ \t-]+", lambda blank: blank[0].expandtabs(2), text)
    builder = _Builder(yaml.parse(text, _LOADER), source, numbered)
    try:
        return builder.document()
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        begun = f" in what begins on line {marks[-1]}" if numbered and marks[-1] != marks[0] else ""
        advice = "check the indentation, and put quotes round a value that holds any of { } [ ] : # * @ %"
        raise builder.error(marks[0], f"this is not valid YAML: {error.problem}{begun}; {advice}") from None
    except (yaml.YAMLError, UnicodeError):
        control = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, control.start() if control else 0) + 1
        raise builder.error(line, "this is not YAML text: it holds a control character") from None


class _Builder:
    def __init__(self, events: Iterator[Any], source: str, numbered: bool) -> None:
        self.events, self.source, self.numbered = events, source, numbered
        self.anchors: dict[str, Node] = {}
        self.values = 0

    def error(self, line: int | None, problem: str) -> BadInputError:
        return BadInputError(f"{Node(None, self.source, line if self.numbered else None).place}: {problem}")

    def document(self) -> Node:
        starts = (event for event in self.events if isinstance(event, yaml.DocumentStartEvent))
        documents = (self.node(next(self.events), 0) for _ in starts)
        filled = (document for document in documents if document.value is not None)
        first, second = next(filled, Node(None, self.source)), next(filled, None)
        if second:
            raise self.error(second.line, "a second YAML document begins here; remove the '---' above it")
        return first

    def node(self, event: Any, depth: int) -> Node:
        node = Node(None, self.source, event.start_mark.line + 1 if self.numbered else None)
        self.count(node.line, depth)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(node.line, "no anchor has this name; put quotes round a value that starts with *")
            return self.copy(self.anchors[event.anchor], node.line, depth)
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null|seq|map)", event.tag):
            raise self.error(node.line, "YAML tags are not supported; put quotes round a value that starts with !")
        if isinstance(event, yaml.ScalarEvent):
            node.value = event.value if event.style or event.tag else scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node.value = list(self.children(depth))
        else:
            node.value = self.mapping(self.children(depth))
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self.node(event, depth + 1)

    def mapping(self, children: Iterator[Node]) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        for key, child in zip(children, children, strict=True):
            if not isinstance(key.value, str):
                raise self.error(key.line, "a key must be a name; put quotes round a value that starts with {")
            if key.value in entries:
                first = entries[key.value].line
                named = f"{shown_key(key.value)}: is given twice; the first is on line {first}"
                raise self.error(key.line, "a key is given twice in this line" if first == key.line else named)
            child.line = key.line
            entries[key.value] = child
        if merged := entries.pop("<<", None):
            for other in merged.items or [merged]:
                if not isinstance(other.value, dict):
                    raise self.error(merged.line, "<< needs keys and values to merge, such as *defaults")
                entries = other.value | entries
        return entries

    def copy(self, node: Node, line: int | None, depth: int) -> Node:
        self.count(line, depth)
        if isinstance(node.value, dict):
            return node.holding({key: self.copy(child, line, depth + 1) for key, child in node.value.items()})
        if isinstance(node.value, list):
            return node.holding([self.copy(child, line, depth + 1) for child in node.value])
        return node.holding(node.value)

    def count(self, line: int | None, depth: int) -> None:
        self.values += 1
        if depth > MAX_DEPTH:
            raise self.error(line, f"this is nested deeper than the limit of {MAX_DEPTH} levels")
        if self.values > MAX_VALUES:
            raise self.error(line, f"this is past the limit of {MAX_VALUES:,} keys and values")
