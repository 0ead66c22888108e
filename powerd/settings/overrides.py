"""`--set a.b=value`."""

from dataclasses import dataclass
from typing import Self

from powerd.errors import BadInputError
from powerd.settings.yaml_models import folded, spelling_of
from powerd.settings.yaml_tree import MAX_DEPTH, Node, parse_tree, scalar, shown_key
from powerd.spelling import suggest

_SOURCE = "--set"


@dataclass(frozen=True)
class Override:
    path: tuple[str, ...]
    node: Node

    @classmethod
    def parse(cls, text: str) -> Self:
        key, equals, value = (part.strip() for part in text.partition("="))
        path = tuple(key.split("."))
        if not equals or not all(path) or len(path) > MAX_DEPTH:
            raise BadInputError(f"--set {shown_key(text)}: write KEY=VALUE, as in policy.risk=2")
        if value.startswith(("[", "{", '"', "'")):
            return cls(path, parse_tree(value, _SOURCE, numbered=False))
        return cls(path, Node(scalar(value), _SOURCE))

    @property
    def is_for_one_host(self) -> bool:
        return len(self.path) > 2 and folded(self.path[0]) == "hosts"

    def apply(self, root: Node) -> None:
        _put(root, self.path, self.node)

    def apply_to_host(self, hosts: list[Node]) -> None:
        """For `hosts.NAME.key`. The name may hold dots."""
        by_name = {str(host.entries["name"].value).lower(): host for host in hosts if "name" in host.entries}
        for end in range(len(self.path) - 1, 1, -1):
            if host := by_name.get(".".join(self.path[1:end]).lower()):
                return _put(host, self.path[end:], self.node)
        raise BadInputError(f"--set: hosts.{shown_key(self.path[1])}: no such host; {suggest(self.path[1], by_name)}")


def _put(parent: Node, path: tuple[str, ...], node: Node) -> None:
    if not isinstance(parent.value, dict):
        parent.value, parent.source, parent.line = {}, _SOURCE, None
    key = path[0] if path[0] in parent.value else spelling_of(path[0], parent.value) or path[0]
    if len(path) == 1:
        parent.value[key] = node
    else:
        _put(parent.value.setdefault(key, Node(None, _SOURCE)), path[1:], node)
