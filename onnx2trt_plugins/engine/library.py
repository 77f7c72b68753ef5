"""Where the plugin library is."""

import os
from pathlib import Path

from onnx2trt_plugins.errors import UsageError

OVERRIDE = "ONNX2TRT_PLUGINS_LIBRARY"
_FOLDER = Path(__file__).resolve().parent.parent / "lib"


def library_path() -> Path:
    """The library that came with the package, or the one that ONNX2TRT_PLUGINS_LIBRARY names."""
    if chosen := os.environ.get(OVERRIDE):
        path = Path(chosen).expanduser().absolute()
        if not path.is_file():
            raise UsageError(f"{OVERRIDE} names {path}, which is not a file")
        return path
    found = list(_FOLDER.glob("libonnx2trt_plugins-*.so"))
    if len(found) != 1:
        raise UsageError(
            f"{_FOLDER} must hold one plugin library and holds {len(found)}; run `make plugins` "
            f"in a checkout, reinstall the package, or set {OVERRIDE}"
        )
    return found[0]
