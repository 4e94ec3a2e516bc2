"""YAML as people type it, read against a msgspec type, with errors that give the line.

The type decides what each scalar means, so `1e-4` is a number, `E4M3` is `e4m3`, `128x128` is a
pair, and a pattern such as `1.10` or `no` stays text.
"""

import io
import os
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import msgspec
import msgspec.inspect as types
import yaml

from fp8conv.errors import InputError, nearest_words

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_NODES = 200_000  # With aliases expanded.
_LEAST_LIKENESS = 0.7  # Of a wrong key to the one that it is taken for.

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_PAIR = re.compile(r"[\[(]?\s*(-?\d+)\s*[x\u00d7*,]\s*(-?\d+)\s*[\])]?", re.IGNORECASE)
_WRONG_TYPE = object()  # A node cannot be read as the type that was tried.
_HINTS = {  # The likely cause of a syntax error, by what the file holds.
    b"```": "remove the Markdown fence (```)",
    "\u00a0".encode(): "replace the non-breaking spaces with plain ones",
    b"\t": "indent with spaces, not tabs",
    b": *": "put patterns that start with * in quotes",
}


def read_yaml(
    data: bytes, shape: type, name: str, choices: dict[str, tuple[str, ...]]
) -> dict[str, Any]:
    """The mapping in `data`, as plain values that fit `shape`. Keys with no value are left out.

    `choices` has the allowed values of those keys whose type does not list them.
    """
    if len(data) > MAX_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB; use patterns")
    try:
        _refuse_deep_nesting(data, name)
        root = yaml.compose(data, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = next(
            (hint for sign, hint in _HINTS.items() if sign in data), "check the indentation"
        )
        raise InputError(f"{name}, line {line}: not YAML ({error.problem}); {hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    if root is None:
        raise InputError(f"{name} is empty; `fp8conv recipes fp8-channel` prints one to start from")
    value: dict[str, Any] = _Reader(name, choices).read(root, types.type_info(shape), "the recipe")
    return value


def read_mapping(
    mapping: Mapping[str, Any], shape: type, name: str, choices: dict[str, tuple[str, ...]]
) -> dict[str, Any]:
    """The same, for what the YAML would have held."""
    try:
        plain = msgspec.to_builtins(dict(mapping), enc_hook=os.fspath)
        root = yaml.SafeDumper(io.StringIO()).represent_data(plain)
    except (TypeError, RecursionError) as error:
        raise InputError(f"{name} may hold only text, numbers, lists and dicts ({error})") from None
    value: dict[str, Any] = _Reader(name, choices).read(root, types.type_info(shape), name)
    return value


def _refuse_deep_nesting(data: bytes, name: str) -> None:
    depth = 0
    for event in yaml.parse(data, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise InputError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels")


class _Reader:
    def __init__(self, name: str, choices: dict[str, tuple[str, ...]]) -> None:
        self.name, self.choices = name, choices
        self.nodes_left = MAX_NODES

    def fail(self, node: yaml.Node, problem: str) -> NoReturn:
        line = f", line {_line_of(node)}" if node.start_mark else ""
        raise InputError(f"{self.name}{line}: {problem}")

    def count(self, node: yaml.Node) -> None:
        self.nodes_left -= 1
        if self.nodes_left < 0:
            self.fail(node, f"more than the limit of {MAX_NODES} values; use patterns")

    def read(self, node: yaml.Node, kind: types.Type, what: str) -> Any:
        self.count(node)
        options = kind.types if isinstance(kind, types.UnionType) else (kind,)
        for option in sorted(options, key=lambda option: isinstance(option, types.StrType)):
            if (value := self.read_as(node, option, what)) is not _WRONG_TYPE:
                return value
        wanted = " or ".join(filter(None, map(_describe, options)))
        found = f", not {node.value[:60]!r}" if isinstance(node, yaml.ScalarNode) else ""
        self.fail(node, f"{what} must be {wanted}{found}")

    def read_as(self, node: yaml.Node, kind: types.Type, what: str) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, kind) if isinstance(kind, types.StructType) else _WRONG_TYPE
        items = node.value
        if isinstance(node, yaml.ScalarNode):
            pair = _PAIR.fullmatch(node.value.strip())
            if not (pair and isinstance(kind, types.TupleType)):
                return _scalar(node.value.strip(), kind)
            items = [yaml.ScalarNode("", text, node.start_mark) for text in pair.groups()]
        if isinstance(kind, types.VarTupleType):
            return [self.read(item, kind.item_type, f"each of {what}") for item in items]
        if isinstance(kind, types.TupleType) and len(items) == len(kind.item_types):
            pairs = zip(items, kind.item_types, strict=True)
            return [self.read(item, part, f"each of {what}") for item, part in pairs]
        return _WRONG_TYPE

    def mapping(self, node: yaml.Node, kind: types.StructType, depth: int = 0) -> dict[str, Any]:
        if not isinstance(node, yaml.MappingNode) or depth > MAX_DEPTH:
            self.fail(node, "<< must name another mapping")
        fields = {field.name: field for field in kind.fields}
        merged: dict[str, Any] = {}
        values: dict[str, Any] = {}
        seen: dict[str, int] = {}
        for key_node, value_node in node.value:
            self.count(key_node)
            key = key_node.value.strip() if isinstance(key_node, yaml.ScalarNode) else "?"
            if key in seen:
                self.fail(key_node, f"'{key}' is already set on line {seen[key]}; keep one")
            seen[key] = _line_of(key_node)
            if key_node.tag == _MERGE:
                merged = self.mapping(value_node, kind, depth + 1)
            elif key not in fields:
                near = nearest_words(key[:60].lower(), fields, 1, _LEAST_LIKENESS)
                hint = f"did you mean '{near[0]}'?" if near else f"the keys are {', '.join(fields)}"
                self.fail(key_node, f"unknown key {key[:60]!r}; {hint}")
            elif value_node.tag != _NULL:
                allowed = self.choices.get(key)
                value_type = types.LiteralType(allowed) if allowed else fields[key].type
                values[key] = self.read(value_node, value_type, key)
            elif isinstance(fields[key].type, types.BoolType):
                self.fail(key_node, f"'{key}' has no value; write true or false")
        values = merged | values
        needs = [(field.name,) for field in kind.fields if field.required]
        for keys in (*needs, getattr(kind.cls, "NEEDS_ONE_OF", ())):
            if keys and values.keys().isdisjoint(keys) and not depth:
                self.fail(node, f"{' or '.join(map(repr, keys))} is missing")
        return values


def _line_of(node: yaml.Node) -> int:
    return node.start_mark.line + 1 if node.start_mark else 0


def _scalar(text: str, kind: types.Type) -> Any:
    match kind:
        case types.LiteralType(values=choices) if text.lower() in choices:
            return text.lower()
        case types.BoolType() if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        case types.IntType(ge=low, le=high) if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
            number = int(text)
            return number if low is None or high is None or low <= number <= high else _WRONG_TYPE
        case types.FloatType() if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
            return float(text)
        case types.StrType() if text:
            return text
    return _WRONG_TYPE


def _describe(kind: types.Type) -> str:
    match kind:
        case types.LiteralType(values=choices):
            return "one of " + ", ".join(map(str, choices))
        case types.IntType(ge=low, le=high):
            return "a whole number" + (f" from {low} to {high}" if high else "")
        case types.StructType(fields=fields):
            return f"a mapping with the keys {', '.join(field.name for field in fields)}"
    plain = {
        types.BoolType: "true or false",
        types.FloatType: "a number",
        types.StrType: "text",
        types.TupleType: "a pair such as [128, 128]",
        types.VarTupleType: "a list",
    }
    return plain.get(type(kind), "")
