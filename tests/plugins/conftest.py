import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def build_folder():
    if not (folder := os.environ.get("ONNX2TRT_PLUGINS_BUILD")):
        pytest.skip("needs what `make test` builds beside the library")
    return Path(folder)
