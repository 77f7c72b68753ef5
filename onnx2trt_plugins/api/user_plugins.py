"""A user's own plugins: `--plugin-lib` and `--map`."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import onnx
from onnx import AttributeProto

from onnx2trt_plugins.errors import ConversionError, UsageError, suggestion
from onnx2trt_plugins.model.graph import Node, all_nodes, is_plugin, label
from onnx2trt_plugins.model.io.exporter import node_proto
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.ops.base import SHAPE_INPUTS_ATTRIBUTE

if TYPE_CHECKING:
    from onnx2trt_plugins.engine.probe import RegisteredPlugin

_DOMAIN = "trt.plugins"
_PARSER_ATTRIBUTES = ("plugin_version", "plugin_namespace", SHAPE_INPUTS_ATTRIBUTE)
#: The field types that TensorRT's parser can fill from each kind of attribute.
_FIELD_TYPES = {
    AttributeProto.FLOAT: ("FLOAT32",),
    AttributeProto.FLOATS: ("FLOAT32",),
    AttributeProto.INT: ("INT32", "INT64"),
    AttributeProto.INTS: ("INT32", "INT64"),
    AttributeProto.STRING: ("CHAR",),
    AttributeProto.STRINGS: ("CHAR",),
}


@dataclass(frozen=True)
class OwnPlugins:
    libraries: list[Path]
    #: The plugin that `--map` chose for each ONNX op.
    mapped: dict[str, RegisteredPlugin]
    #: The libraries' plugins, which take the nodes of their own name without `--map`.
    loaded: list[RegisteredPlugin]

    @property
    def ops(self) -> set[str]:
        """Ops that the rewriter must leave alone."""
        return set(self.mapped) | {c.name for c in self.loaded if not onnx.defs.has(c.name)}

    def nodes(self, model: Model) -> list[Node]:
        """The nodes that `apply` has sent to these plugins."""
        names = {creator.name for creator in (*self.loaded, *self.mapped.values())}
        sent = [node for node in all_nodes(model.graph) if "plugin_namespace" in node.attrs]
        return [node for node in sent if node.op in names and not is_plugin(node)]

    def check(self, model: Model) -> None:
        """The parser would drop or misread, without a word, attributes that fit no field."""
        nodes = [node for node in all_nodes(model.graph) if not is_plugin(node)]
        present = {node.op for node in nodes}
        if absent := sorted(self.mapped.keys() - present):
            op = absent[0]
            raise UsageError(f"--map: the model has no {op} node{suggestion(op, present)}")
        by_name = {c.name: c for c in self.loaded if not onnx.defs.has(c.name)}
        for node in nodes:
            if node.op in self.mapped:
                _check_attributes(node, self.mapped[node.op])
            elif node.op in by_name:
                _check_spelling(node, by_name[node.op])

    def apply(self, model: Model) -> None:
        by_name = {creator.name: creator for creator in self.loaded}
        for node in all_nodes(model.graph):
            if is_plugin(node):
                continue
            if creator := self.mapped.get(node.op):
                node.op, node.domain = creator.name, _DOMAIN
                node.attrs["plugin_version"] = creator.version
                node.attrs["plugin_namespace"] = creator.namespace
            elif node.op in by_name and (node.domain or not onnx.defs.has(node.op)):
                node.attrs.setdefault("plugin_namespace", by_name[node.op].namespace)


def find_own_plugins(
    paths: Sequence[Path], wanted: Mapping[str, str], backend: str | None
) -> OwnPlugins:
    """Asks TensorRT what the libraries hold; without such options, TensorRT is not needed."""
    libraries = list(dict.fromkeys(paths))
    if not libraries and not wanted:
        return OwnPlugins([], {}, [])
    from onnx2trt_plugins.engine import probe, process
    from onnx2trt_plugins.engine.backend_choice import choose_backend

    for library in libraries:
        if not library.is_file():
            raise UsageError(f"--plugin-lib: there is no file {library}")
    registry = process.call(choose_backend(backend), probe.registry, libraries)
    known = registry.loaded + registry.built_in
    mapped = {op: _creator(target, known) for op, target in wanted.items()}
    return OwnPlugins(libraries, mapped, registry.loaded)


def _creator(target: str, known: list[RegisteredPlugin]) -> RegisteredPlugin:
    name, version = target, ""
    if not any(creator.name == target for creator in known) and ":" in target:
        name, _, version = target.rpartition(":")
    named = [creator for creator in known if creator.name == name]
    if not named:
        hint = suggestion(name, (creator.name for creator in known))
        raise UsageError(f"--map: no library given with --plugin-lib has a plugin {name!r}{hint}")
    matching = [creator for creator in named if version in ("", creator.version)]
    if len({creator.version for creator in matching}) != 1:
        versions = " or ".join(f"{name}:{creator.version}" for creator in named)
        raise UsageError(f"--map: {target} names no single version of the plugin; write {versions}")
    return matching[0]


def _check_spelling(node: Node, creator: RegisteredPlugin) -> None:
    """A node that was made for a plugin may carry more attributes, but none in a field's place."""
    unset = creator.fields.keys() - node.attrs.keys()
    for name in sorted(node.attrs.keys() - creator.fields.keys() - set(_PARSER_ATTRIBUTES)):
        if near := difflib.get_close_matches(name.lower(), unset, n=1, cutoff=0.8):
            raise ConversionError(
                f"attribute {name!r} of {node.op} node {label(node)!r} is no field of the plugin, "
                f"which would take its default for {near[0]!r}; rename the attribute"
            )


def _check_attributes(node: Node, creator: RegisteredPlugin) -> None:
    for attribute in node_proto(node).attribute:
        name = attribute.name
        if name in _PARSER_ATTRIBUTES:
            continue
        where = f"--map: attribute {name!r} of {node.op} node {label(node)!r}"
        if name not in creator.fields:
            hint = suggestion(name, creator.fields)
            raise ConversionError(f"{where} is no field of the plugin {creator.name}{hint}")
        field = creator.fields[name]
        open_ended = field == "UNKNOWN" or attribute.type == AttributeProto.TENSOR
        if not open_ended and field not in _FIELD_TYPES.get(attribute.type, ()):
            kind = AttributeProto.AttributeType.Name(attribute.type)
            raise ConversionError(f"{where} is {kind}, but {creator.name} takes {field} there")
