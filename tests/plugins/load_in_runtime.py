"""Loads the library into a real TensorRT runtime, and creates and re-creates plugins there.

Arguments: the runtime's module, how to load, the library, and JSON with each plugin's attributes.
Prints JSON with what the runtime reports of each plugin.
"""

import ctypes
import importlib
import json
import sys

import numpy as np

module, how, library, plugins = sys.argv[1:]
if how == "dlopen_first":
    ctypes.CDLL(library)
trt = importlib.import_module(module)
registry = trt.get_plugin_registry()
if how == "dlopen":
    ctypes.CDLL(library)
elif how == "load_library":
    assert registry.load_library(library) is not None


def as_field(name, value):
    if isinstance(value, str):
        return name, value.encode() + b"\0", trt.PluginFieldType.CHAR
    if np.asarray(value).dtype.kind == "f":
        return name, np.array(value, np.float32).ravel(), trt.PluginFieldType.FLOAT32
    return name, np.array(value, np.int32).ravel(), trt.PluginFieldType.INT32


def create(creator, attributes, phase):
    kept = [as_field(name, value) for name, value in attributes.items()]
    fields = trt.PluginFieldCollection([trt.PluginField(*field) for field in kept])
    return creator.create_plugin("layer", fields, phase)


seen = {}
for name, attributes in json.loads(plugins).items():
    creator = registry.get_creator(name, "1", "")
    built = create(creator, attributes, trt.TensorRTPhase.BUILD)
    loaded = create(creator, {**attributes, "format_version": 1}, trt.TensorRTPhase.RUNTIME)
    seen[name] = {
        "name": loaded.get_capability_interface(trt.PluginCapabilityType.CORE).plugin_name,
        "outputs": built.get_capability_interface(trt.PluginCapabilityType.BUILD).num_outputs,
        "fields": sorted(field.name for field in creator.field_names),
    }
    assert create(creator, {**attributes, "format_version": 99}, trt.TensorRTPhase.RUNTIME) is None
print(json.dumps(seen))
