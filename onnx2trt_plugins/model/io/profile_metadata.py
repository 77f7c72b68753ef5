"""The shapes that a rewritten file holds for, kept in its metadata if a rewrite relied on them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import astuple

from onnx2trt_plugins.errors import UsageError
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.profiles import Profile, ShapeRange

BOUNDS = "onnx2trt_plugins.bounds_for"
"""A later rewrite renews these."""
BRANCHES = "onnx2trt_plugins.branches_for"
"""The If branches and Pads of other shapes are gone for good."""


def record(model: Model, key: str, profiles: Sequence[Profile]) -> None:
    entries = model.header.metadata_props
    entry = next((entry for entry in entries if entry.key == key), None) or entries.add(key=key)
    entry.value = json.dumps([{name: astuple(r) for name, r in p.items()} for p in profiles])


def remove(model: Model, key: str) -> None:
    entries = model.header.metadata_props
    for entry in [entry for entry in entries if entry.key == key]:
        entries.remove(entry)


def mark_named_bounds(model: Model) -> None:
    """Version 0.1.0 marked its bounds by their names alone."""
    if not recorded(model, [BOUNDS]):
        return
    nodes = [node for node in g.all_nodes(model.graph) if g.is_standard(node, "Min")]
    if not any(map(g.is_bound, nodes)):
        for node in nodes:
            if node.name.endswith("/profile_bound"):
                g.set_role(node, g.BOUND)


def recorded(model: Model, keys: Sequence[str] = (BOUNDS, BRANCHES)) -> list[Profile]:
    """The profiles under the first of these keys that the file has; none if it holds for all."""
    values = {entry.key: entry.value for entry in model.header.metadata_props}
    text = next((values[key] for key in keys if key in values), "[]")
    return [
        {name: ShapeRange(*map(tuple, ends)) for name, ends in profile.items()}
        for profile in json.loads(text)
    ]


def check(model: Model, profiles: Sequence[Profile]) -> None:
    """Refuses shapes at which a branch that an earlier rewrite dropped might be taken."""
    earlier = recorded(model, [BRANCHES])
    for profile in profiles:
        if earlier and not any(_within(profile, old) for old in earlier):
            ranges = " or ".join(
                ", ".join(f"{name!r} from {r.min} to {r.max}" for name, r in old.items())
                for old in earlier
            )
            raise UsageError(
                f"this file was rewritten for {ranges} and lacks what other shapes need, such as "
                "If branches or Pads; stay within those, or start from the original model"
            )


def _within(profile: Profile, outer: Profile) -> bool:
    return all(
        lowest <= low and high <= highest
        for name in profile.keys() & outer.keys()
        for lowest, low, high, highest in zip(
            outer[name].min, profile[name].min, profile[name].max, outer[name].max, strict=False
        )
    )
