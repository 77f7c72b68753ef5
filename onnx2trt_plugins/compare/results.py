"""What a comparison found, in the form that the terminal, JSON, JUnit and HTML all read."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Fate = Literal["matched", "excused", "unmatched"]


@dataclass(frozen=True)
class Box:
    """One side's detection and what became of it."""

    side: Literal["A", "B"]
    image: int
    row: int
    corners: tuple[float, ...]
    score: float | None
    label: int | None
    fate: Fate
    reason: str = ""
    corners_alone: bool = False
    """Whether its output holds four corners and nothing else, as TensorFlow's does."""

    def to_json(self) -> dict[str, Any]:
        """JSON has no NaN or infinity, so these become null."""
        *corners, score = (
            x if x is not None and math.isfinite(x) else None for x in (*self.corners, self.score)
        )
        return asdict(self) | {"corners": corners, "score": score}

    def __str__(self) -> str:
        parts = [f"{self.side} row {self.row}" + (f" of image {self.image}" if self.image else "")]
        parts.append("[" + ", ".join(f"{corner:.6g}" for corner in self.corners) + "]")
        if self.label is not None:
            parts.append(f"label {self.label}")
        if self.score is not None:
            parts.append(f"score {self.score:.5g}")
        return " ".join(parts) + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True)
class Check:
    """The verdict on one output, or on one plugin node. True when it passed.

    Attributes:
        compared: How many values or boxes are evidence. Padding and NaN are not.
        histogram: Counts of absolute errors: exact, then one bin a decade (see tensors.py).
        node: The plugin node. In a Loop, `name` also says which pass.
        load: The error as a share of what is allowed, where that has a measure.
        flipped: How many confident boxes have no partner, and no cut-off to excuse that.
        only_choices: Whether the sides differ in which boxes they keep, and not in the values.
    """

    name: str
    method: Literal["values", "exact", "set", "plugin", "run"]
    passed: bool
    message: str
    compared: int = 0
    max_error: float | None = None
    histogram: tuple[int, ...] = ()
    boxes: tuple[Box, ...] = ()
    node: str | None = None
    load: float = 0.0
    flipped: int = 0
    only_choices: bool = False

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> dict[str, Any]:
        fields = ("name", "method", "passed", "message", "compared", "max_error")
        unpaired = [box.to_json() for box in self.boxes if box.fate != "matched"]
        return {name: getattr(self, name) for name in fields} | {"unpaired_boxes": unpaired}


@dataclass(frozen=True)
class Picture:
    """A small JPEG of an input image, and the size of the input itself."""

    jpeg: bytes
    height: int
    width: int
    channels_last: bool = False


@dataclass
class Case:
    """One set of inputs, run through both sides."""

    name: str
    shapes: dict[str, tuple[int, ...]]
    outputs: list[Check]
    plugins: list[Check] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)

    @property
    def checks(self) -> list[Check]:
        return self.plugins + self.outputs

    @property
    def passed(self) -> bool:
        return all(self.checks)

    @property
    def title(self) -> str:
        shapes = (f"{name}:{'x'.join(map(str, shape))}" for name, shape in self.shapes.items())
        return f"{self.name} ({', '.join(shapes)})" if self.shapes else self.name


@dataclass
class Comparison:
    """The result of `compare`. Side A is the reference."""

    a: str
    b: str
    precision: str
    cases: list[Case]
    engine_ran: bool = False
    notes: list[str] = field(default_factory=list)
    cause: str = ""
    """For the first case that differs: where the error takes off, and the next step."""

    def __bool__(self) -> bool:
        return self.passed

    @property
    def has_evidence(self) -> bool:
        return any(check.compared for case in self.cases for check in case.outputs)

    @property
    def differs(self) -> bool:
        return not all(case.passed for case in self.cases)

    @property
    def passed(self) -> bool:
        return self.has_evidence and not self.differs

    @property
    def summary(self) -> str:
        """One line. A plugin node that differs comes first, as it explains the outputs."""
        for case in self.cases:
            for check in case.checks:
                if check.method == "run":
                    return f"on {case.title}, {check.message}"
                if not check:
                    kind = "plugin node" if check.method == "plugin" else "output"
                    told = f"{kind} {check.name!r} differs on {case.name}: {check.message}"
                    return f"{told}. {self.cause}" if self.cause else told
        if not self.has_evidence:
            return (
                "no evidence: every result was empty on both sides. "
                "Give inputs on which the model finds something, with --input or --range"
            )
        inputs = "1 input" if len(self.cases) == 1 else f"{len(self.cases)} inputs"
        return f"both sides agree on {inputs} at {self.precision} tolerances"

    def to_json(self) -> dict[str, Any]:
        cases = [
            {
                "name": case.name,
                "shapes": {name: list(shape) for name, shape in case.shapes.items()},
                "passed": case.passed,
                "outputs": [check.to_json() for check in case.outputs],
                "plugins": [check.to_json() for check in case.plugins],
            }
            for case in self.cases
        ]
        fields = ("a", "b", "passed", "summary", "has_evidence", "precision", "engine_ran", "notes")
        return {name: getattr(self, name) for name in fields} | {"cases": cases}
