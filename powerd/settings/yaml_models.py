"""Reads YAML into a pydantic model. Each error names the file, the line and the key."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from powerd.errors import BadInputError
from powerd.settings.passwords import INLINE_PASSWORD, without_passwords
from powerd.settings.section import Section
from powerd.settings.yaml_tree import Node, shown_key
from powerd.spelling import suggest

Model = TypeVar("Model", bound=BaseModel)
Location = tuple[str | int, ...]

_MOST_SHOWN = 10
_PASSWORD_KEY = re.compile(r"(?i)([a-z]+[_-])?pass(word|wd)?(?![\w-])")
_EXPECTED = {
    "int": "a whole number",
    "float": "a number, with a point for decimals",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text; put quotes round a value that starts with { or [",
    "path": "a path",
    "tuple": "a list, such as [a, b]",
    "list": "a list, such as [a, b]",
    "dict": "keys and values, such as 'key: value'",
    "model": "keys and values, such as 'key: value'",
}


def folded(name: str) -> str:
    """What is left of a name if letter case and the choice of - or _ do not matter."""
    return name.strip().lower().replace("-", "_")


def spelling_of(name: str, valid: Iterable[str]) -> str | None:
    return next((other for other in valid if folded(other) == folded(name)), None)


class Document:
    """A YAML tree, and what is wrong with it."""

    def __init__(self, root: Node, folder: Path) -> None:
        self.root, self.folder = root, folder
        self._problems: dict[tuple[str, str, str], str] = {}

    def validate(self, model: type[Model]) -> Model:
        self.respell(self.root, model)
        self.raise_problems()
        try:
            return model.model_validate(self.root.plain(), context={"folder": self.folder})
        except ValidationError as failure:
            errors = failure.errors(include_url=False)
        # pydantic also calls a list too short if its entries were wrong.
        parents = {error["loc"][:end] for error in errors for end in range(len(error["loc"]))}
        for error in errors:
            if error["type"] != "too_short" or error["loc"] not in parents:
                self.complain(error["loc"], _wording(error))
        raise self._failure()

    def complain(self, location: Location, problem: str) -> None:
        node, key = self.find(location)
        # A mistake that many entries inherit from one line is reported once.
        identity = (node.place, key.rpartition("]")[2], problem)
        self._problems.setdefault(identity, ": ".join(filter(None, (node.place, key, without_passwords(problem)))))

    def raise_problems(self) -> None:
        if self._problems:
            raise self._failure()

    def _failure(self) -> BadInputError:
        lines = list(self._problems.values())
        more = [f"and {len(lines) - _MOST_SHOWN:,} more"] if len(lines) > _MOST_SHOWN else []
        return BadInputError("\n".join(lines[:_MOST_SHOWN] + more))

    def find(self, location: Location) -> tuple[Node, str]:
        """The nearest node to a location, and the location as people read it."""
        node, key = self.root, ""
        for part in location:
            if isinstance(part, int) and part < len(node.items):
                node = node.items[part]
                name = node.entries.get("name", node).value
                key += f"[{shown_key(name) if node.entries and isinstance(name, str) else part + 1}]"
            else:
                node = node.entries.get(str(part), node)
                key += f".{shown_key(str(part))}"
        return node, key.removeprefix(".")

    def respell(self, node: Node, annotation: Any, location: Location = ()) -> None:
        """Give keys and choices the model's own spelling, and complain of keys that it does not have."""
        kind, arguments = shape(annotation)
        if kind is Literal and isinstance(node.value, str):
            node.value = spelling_of(node.value, map(str, arguments)) or node.value
        elif kind is list:
            for index, item in enumerate(node.items):
                self.respell(item, arguments[0], (*location, index))
        elif kind is dict:
            for key, child in node.entries.items():
                self.respell(child, arguments[1], (*location, key))
        elif kind is BaseModel and node.value is None and not _optional(annotation):
            node.value = {}
        elif kind is BaseModel and node.entries:
            self._respell_keys(node, arguments[0], location)

    def _respell_keys(self, node: Node, model: type[BaseModel], location: Location) -> None:
        written = node.entries
        if issubclass(model, Section):
            model = model.variant({folded(key): child.value for key, child in written.items()})
        fields = _fields(model)
        names = {key: fields[folded(key)][0] if folded(key) in fields else key for key in written}
        entries: dict[str, Node] = {}
        for key, name in names.items():
            if entries.setdefault(name, written[key]) is not written[key]:
                self.complain((*location, key), f"is given twice; the first is at {entries[name].place}")
        node.value = entries
        inline = [name for name in entries if _PASSWORD_KEY.match(name) and folded(name) not in fields]
        if inline and model.model_config.get("extra") in ("forbid", "allow"):
            # The section's other keys go unnamed: a comma in the password may have made one of its second half.
            self.complain((*location, inline[0]), INLINE_PASSWORD)
            return
        for name, child in list(entries.items()):
            if folded(name) in fields:
                annotation = fields[folded(name)][1]
                if child.value is None and shape(annotation)[0] in (list, dict) and not _optional(annotation):
                    del entries[name]
                else:
                    self.respell(child, annotation, (*location, name))
            elif model.model_config.get("extra") == "forbid":
                self.complain((*location, name), _unknown_key(name, model))


def _unknown_key(key: str, model: type[BaseModel]) -> str:
    if ":" in key:
        return "put a space after the colon"
    fields = _fields(model)
    for section, annotation in fields.values():
        kind, arguments = shape(annotation)
        if kind is BaseModel and folded(key) in _fields(arguments[0]):
            return f"no such key here; it belongs under {section!r}, indented"
    return f"no such key; {suggest(key, (name for name, _ in fields.values()))}"


@cache
def _fields(model: type[BaseModel]) -> dict[str, tuple[str, Any]]:
    named = ((field.alias or name, field.annotation) for name, field in model.model_fields.items())
    return {folded(name): (name, annotation) for name, annotation in named}


def _optional(annotation: Any) -> bool:
    return NoneType in get_args(annotation)


def shape(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """Whether a type is a BaseModel, a list, a dict or a Literal, and of what. None if it is none of those."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is None:
        is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        return (BaseModel, (annotation,)) if is_model else (None, ())
    if origin is Annotated:
        return shape(arguments[0])
    if origin in (Union, UnionType):
        choices = [argument for argument in arguments if argument is not NoneType]
        return shape(choices[0]) if len(choices) == 1 else (None, ())
    if origin in (tuple, list, frozenset, set, Sequence):
        return list, arguments
    return (dict if origin is Mapping else origin), arguments


def _wording(error: Mapping[str, Any]) -> str:
    kind, given, context = error["type"], error["input"], error.get("ctx", {})
    if kind == "value_error":
        return str(context["error"])
    if kind == "missing":
        return "is missing"
    if given is None or given == "":
        return "has no value"
    if kind == "literal_error" and isinstance(given, str):
        choices = re.findall(r"'([^']*)'", context["expected"])
        return f"must be {context['expected']}; {suggest(given[:80], choices)}"
    if kind == "too_short":
        return f"needs {context['min_length']} or more entries"
    if kind.endswith(("_type", "_parsing", "_number")) and (expected := _EXPECTED.get(kind.split("_")[0])):
        return f"must be {expected}"
    return re.sub(r"^\w+ should", "must", error["msg"])
