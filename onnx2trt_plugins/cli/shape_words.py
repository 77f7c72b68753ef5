"""Shapes that the shell has split into several words."""

import re

_SHAPES_FLAG = re.compile(r"--((min|opt|max)[-_]?)?[sS]hapes(=|$)")
_SHAPES_REST = re.compile(r"([^-].*:)?[\[(]?[0-9][0-9x,]*[\])]?(,.*)?")


def join_shapes(words: list[str]) -> list[str]:
    """Polygraphy's `--max-shapes a:[1,3] b:[4]` reaches us as two words; this makes them one."""
    joined: list[str] = []
    in_shapes = False
    for word in words:
        if in_shapes and _SHAPES_REST.fullmatch(word):
            joined[-1] += f" {word}"
            continue
        after_flag = bool(joined and _SHAPES_FLAG.fullmatch(joined[-1]))
        in_shapes = after_flag or bool("=" in word and _SHAPES_FLAG.match(word))
        joined.append(word)
    return joined
