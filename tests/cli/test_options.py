"""Every declared option means the same as a flag, a keyword, a --config key and when printed."""

import dataclasses
import json
from pathlib import Path

import pytest

from onnx2trt_plugins.api import options
from onnx2trt_plugins.api.config_file import read_config
from onnx2trt_plugins.api.keywords import options_of, read_keywords
from onnx2trt_plugins.api.option_kinds import OneOf, ShapeList, Switch
from onnx2trt_plugins.cli import main
from onnx2trt_plugins.compare.criteria import DEFAULTS, Criteria
from onnx2trt_plugins.engine.options import BuildOptions
from onnx2trt_plugins.errors import UsageError
from onnx2trt_plugins.passes.options import RewriteOptions

OPTIONS = options_of(options.ConvertCommand)
TEXTS = {
    "settings": "Op.k=1",
    "add_nms": "yolov8:3",
    "mappings": "A=B:2",
    "workspace": "2G",
    "ranges": "x=-1:2",
    "image_size": "30x40",
    "mean": "1,2,3",
    "scale": "1/255",
    "atol": "y=0.5",
    "max_unmatched": "0.5",
}


def typed(words):
    return main.get_command(None, "convert").make_context("convert", list(words)).params


@pytest.mark.parametrize("keyword", OPTIONS)
def test_the_flag_the_config_key_and_the_printed_form_agree(keyword):
    option = OPTIONS[keyword]
    if isinstance(option, Switch):
        given, words = not option.default, [option.negation if option.default else option.flag]
    else:
        given = option.choices[-1] if isinstance(option, OneOf) else TEXTS.get(keyword, "1")
        words = [option.flag, given]
    value = typed(words)[keyword]
    assert option.read(value) != option.read(None)
    if not isinstance(option, ShapeList):
        assert typed(option.arguments(value))[keyword] == value
    for flag in option.flags:
        lines = ['backend = "tensorrt"', "[models.a]", 'model = "a.onnx"']
        Path("c.toml").write_text("\n".join([*lines, f"{flag.lstrip('-')} = {json.dumps(given)}"]))
        assert read_config(Path("c.toml"), {})["a"][keyword] == value


@pytest.mark.parametrize(
    ("group", "record", "read_by_name"),
    [
        (options.PassKeywords, RewriteOptions, set()),
        (options.BuildKeywords, BuildOptions, set()),
        (options.CriteriaKeywords, Criteria, set()),
    ],
)
def test_each_option_has_a_field_that_takes_it(group, record, read_by_name):
    fields = {field.name for field in dataclasses.fields(record)}
    assert options_of(group).keys() - fields == read_by_name


def test_each_precision_has_default_tolerances():
    assert OPTIONS["precision"].choices == tuple(DEFAULTS)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"hardware_compatibility": "ampere"}, "--hardware-compatibility: 'ampere' is not one of"),
        ({"max_lengths": {"a": 0}}, "--max-length a=0: give a whole number"),
        ({"optimization_level": 6}, "--optimization-level 6: give a whole number"),
    ],
)
def test_python_callers_get_the_checks_of_the_command_line(keywords, message):
    with pytest.raises(UsageError, match=message):
        read_keywords(keywords, options.ConvertKeywords)


def test_python_callers_may_give_a_value_as_it_is_typed():
    typed = {"atol": "boxes=0.003", "image_size": "480x640", "mean": "1,2,3", "seed": "7"}
    values = read_keywords(typed, options.CompareKeywords)
    assert [values[key] for key in typed] == [{"boxes": 0.003}, (480, 640), (1, 2, 3), 7]
    with pytest.raises(UsageError, match="'wide' does not fit HxW"):
        read_keywords({"image_size": "wide"}, options.CompareKeywords)
