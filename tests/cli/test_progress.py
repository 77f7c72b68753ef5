"""Off a terminal, long work names its step in plain lines."""

import re
import time

from onnx2trt_plugins.cli import printing


def test_quick_work_prints_nothing(capsys):
    with printing.progress_bar({"fp16": True}) as progress:
        progress("fp16: checking on a.png", 0.0)
    assert capsys.readouterr() == ("", "")


def test_long_work_names_its_step_on_stderr(capsys, monkeypatch):
    monkeypatch.setattr(printing, "QUIET_CALIBRATION", 0.01)
    line, shown = r"\[\d+ s\] fp16: checking on \\x1b\.png\n", ""
    with printing.progress_bar({"fp16": True}) as progress:
        progress("fp16: checking on \x1b.png", 0.0)
        deadline = time.monotonic() + 30
        while not re.search(line, shown) and time.monotonic() < deadline:
            time.sleep(0.01)
            out, err = capsys.readouterr()
            assert not out
            shown += err
    assert re.search(line, shown)
