"""What a rewrite is told, and what it tells."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from onnx2trt_plugins.model.profiles import Profile

if TYPE_CHECKING:
    from onnx2trt_plugins.passes.precision.heads import Heads, Result, Stage

Case = tuple[str, float, Mapping[str, Any]]
"""Its name, the share of the cases before it, and its values."""


class Calibration(Protocol):
    """Inputs to try a model on, a judge of its outputs, and the user's ear."""

    def cases(self) -> Iterator[Case]:
        """The same each time."""

    def samples(self) -> Iterator[Case]:
        """Those that may set int8's scales; the others are held out."""

    def error(
        self, expected: Mapping[str, Any], actual: Mapping[str, Any], precision: str
    ) -> float:
        """As a share of what is allowed."""

    def rounding_error(
        self, stages: Sequence[Stage], expected: Result, run: Callable[[Heads], Result]
    ) -> float:
        """As `error` for fp16, less the near-ties that go when `run` gets the expected heads."""

    def shows_anything(self, outputs: Mapping[str, Any]) -> bool: ...

    def progress(self, step: str, share: float) -> None: ...

    def note(self, text: str) -> None: ...

    def done(self, cases: int, evidence: bool, failures: list[str]) -> None:
        """How many cases ran, whether any gave a result, and why others did not run."""

    def calibrated(self, evidence: bool) -> None:
        """Int8's scales are set; `evidence` is whether any case gave a result."""


@dataclass(frozen=True)
class RewriteOptions:
    profiles: Sequence[Profile] = ()
    backend: str | None = None
    """None makes a file that suits every back end."""
    uneven_branches: bool = True
    """Whether the installed TensorRT builds an If whose branches differ in shape."""
    keep: Collection[str] = ()
    """ONNX ops to leave native."""
    require: Collection[str] = ()
    """Plugin ops that the result must hold, so that no pass folds their nodes away."""
    only_needed: bool = False
    """Replace only what the back end cannot build."""
    static_outputs: bool = False
    """Pad outputs to their upper bound and add their counts."""
    raw_masks: bool = False
    """Give the mask head's small masks in place of image-sized ones."""
    add_nms: str | None = None
    """The layout of a raw head that is to get decoding and NMS, such as `yolov8:80`."""
    fp16: bool = False
    """Convert the learned layers to half precision."""
    int8: bool = False
    """Quantize the learned layers. It needs `calibration`."""
    keep_fp32: Collection[str] = ()
    """Patterns for the names or ops of nodes that `fp16` and `int8` leave alone."""
    calibration: Calibration | None = None
    """Without it, `fp16` goes by the graph alone."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """`OP.attribute` to its new value, as typed."""
    max_lengths: Mapping[str, int] = field(default_factory=dict)
    """Bounds on lengths that only the data decides, by node name; "" stands for all."""

    @property
    def lowers_precision(self) -> bool:
        return self.fp16 or self.int8


Action = Literal["replaced", "restated", "kept", "declined", "set"]


@dataclass(frozen=True)
class Finding:
    """One decision. `replaced` made a plugin, `restated` standard ops; `kept` is by choice."""

    action: Action
    op: str
    """The op that was made or tried."""
    node: str
    """The node of the original that the pass started from."""
    reason: str = ""
    nodes_removed: int = 0
    cases: int = 0
    """The number of inputs on which the check compared both sides."""
    option: str = ""
    """The flag, such as `--keep`, that led to the decision."""
