import os

import pytest

from onnx2trt_plugins.compare import host
from tests.cuda_device import why_no_gpu

SANITIZING = bool(os.environ.get("ONNX2TRT_PLUGINS_SANITIZE"))
"""`make sanitize` sets this."""

if SANITIZING:  # compute-sanitizer sees more when buffers have no guards
    host.DeviceRun.guard_bytes = 0


@pytest.fixture(scope="session", autouse=True)
def _needs_gpu():
    if reason := why_no_gpu():
        if os.environ.get("ONNX2TRT_PLUGINS_REQUIRE_GPU"):
            pytest.fail(reason)
        pytest.skip(reason)
