"""`convert`: rewrite, build, check, and only then write."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from typing_extensions import Unpack

from onnx2trt_plugins import scratch
from onnx2trt_plugins.api import diagnosis, output_sizes, parser_input
from onnx2trt_plugins.api.collector import rare_collections
from onnx2trt_plugins.api.command_line import convert_command
from onnx2trt_plugins.api.destination import Destination
from onnx2trt_plugins.api.job import Job, load_job
from onnx2trt_plugins.api.keywords import (
    Values,
    check_inputs_are_used,
    filled,
    input_keywords,
    options_of,
    read_keywords,
    verify_keywords,
)
from onnx2trt_plugins.api.options import (
    CompareKeywords,
    ConvertKeywords,
    ShapeKeywords,
)
from onnx2trt_plugins.api.paths import PathLike, check_outputs
from onnx2trt_plugins.api.results import Engine, Report, reporting
from onnx2trt_plugins.backends import BACKENDS, LACKING_TYPES, Backend
from onnx2trt_plugins.engine import backend_choice, builder, gpu, load_snippets, process, triton
from onnx2trt_plugins.engine.options import BuildOptions, parse_capabilities
from onnx2trt_plugins.errors import BuildFailure, ConversionError, UsageError
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.shape_options import lacking_shapes
from onnx2trt_plugins.ops import OPS


@rare_collections()
def convert(
    model: PathLike, output: PathLike | None = None, **keywords: Unpack[ConvertKeywords]
) -> Report:
    """Builds an engine and writes it, with the plugin library beside it.

    Raises UsageError for a wrong call or an unreadable file, and ConversionError where the
    model cannot be converted or a check fails. Either way, older outputs stay as they were.
    """
    values = read_keywords(keywords, ConvertKeywords)
    check_inputs_are_used(values)
    backend = backend_choice.choose_backend(values["backend"])
    _refuse_lacking_options(values, backend)
    options = _build_options(values, backend)
    destination = Destination.of(model, output, values["name"], values["triton_repo"])
    with (
        reporting(Report("convert", str(model)), values["report"]) as report,
        scratch.folder() as folder,
        destination.folders(),
        scratch.file(scratch.temporary_beside(destination.engine.resolve(), ".engine")) as engine,
        process.Child(backend, folder) as child,
    ):
        job = load_job(model, {**values, "backend": backend.name}, _outputs(destination, values))
        _check_input_types(job, report)
        _require_shapes(job, keywords, output)
        if not options.compute_capabilities:  # which name the GPU of another machine
            backend_choice.check_gpu(backend)
        conversion = _Conversion(job, backend, options, values, report, folder, engine)
        conversion.run(destination, child)
    return report


def _outputs(destination: Destination, values: Values) -> list[PathLike | None]:
    return [*destination.files, values["save_onnx"], values["timing_cache"]]


def _refuse_lacking_options(values: Values, backend: Backend) -> None:
    """The back end would ignore them without a word."""
    for keyword in sorted(backend.lacks_options):
        if values[keyword]:
            other = next(other for other in BACKENDS.values() if keyword not in other.lacks_options)
            flag = options_of(ConvertKeywords)[keyword].flag
            raise UsageError(
                f"{flag} is not available with {backend.title}; "
                f"leave it out, or use --backend {other.name}"
            )


def _build_options(values: Values, backend: Backend) -> BuildOptions:
    capabilities = parse_capabilities(values["compute_capabilities"], backend)
    device = gpu.local_gpu()
    if not capabilities and device and device.capability in backend.opt_in_capabilities:
        capabilities = (device.capability,)
    return filled(BuildOptions, values, compute_capabilities=capabilities)


def _check_input_types(job: Job, report: Report) -> None:
    """TensorRT's own message does not name the input."""
    for entry in job.inputs:
        kind = "no tensor" if entry.dtype is None else f"of type {entry.dtype}"
        if entry.dtype is None or str(entry.dtype) in LACKING_TYPES:
            raise ConversionError(
                f"input {entry.name!r} is {kind}, which an engine cannot take; "
                "export it as a float32, int32 or int64 tensor"
            )
        if str(entry.dtype) == "float64":
            report.notes.append(f"TensorRT has no float64, so input {entry.name!r} is float32.")


def _require_shapes(job: Job, keywords: ConvertKeywords, output: PathLike | None) -> None:
    if lacking := lacking_shapes(job.inputs, job.profiles):
        names = ", ".join(repr(entry.name) for entry in lacking)
        raise UsageError(
            f"the engine needs a range of shapes for {names}; fill in the blanks and run:\n"
            f"  {convert_command(job, output, keywords)}"
        )


class _Conversion:
    def __init__(
        self,
        job: Job,
        backend: Backend,
        options: BuildOptions,
        values: Values,
        report: Report,
        folder: Path,
        engine: Path,
    ) -> None:
        self.job, self.backend, self.options = job, backend, options
        self.values, self.report, self.folder = values, report, folder
        self.progress = values["progress"] or (lambda step, share: None)
        # Beside its destination, which saves a copy.
        self.engine = engine
        # Polygraphy updates a cache in place, so it gets a copy.
        self.cache = folder / "timing.cache"

    def run(self, destination: Destination, child: process.Child) -> None:
        self.progress("Rewriting", 0.0)
        parser_input.suit_installed_version(self.job, self.backend)
        self.job.rewrite(self.report)
        if not self.values["compute_capabilities"]:
            backend_choice.check_driver(self.job.our_libraries + self.job.own.libraries)
        self._check_files(destination)
        verifier = None
        if (asked := verify_keywords(self.values)) is not None:
            from onnx2trt_plugins.api.verify import Verifier

            self.progress("Comparing", 0.0)
            shapes = {keyword: self.values[keyword] for keyword in options_of(ShapeKeywords)}
            keywords = {**shapes, **input_keywords(self.values), **asked}
            verifier = Verifier(self.job, keywords, self.report, self.folder)
            verifier.check_rewrite()
        sizes = output_sizes.output_bytes(self.job.model, self.job.profiles)
        self.job.finish(self.report)
        built = self._build(destination, child)
        ran = False
        if verifier and backend_choice.can_run(self.backend, self.options.compute_capabilities):
            verifier.check_engine(self.engine, self.backend)
            ran = True
        libraries = self._write(destination, built)
        self.report.engine = Engine(
            path=str(destination.engine),
            bytes=destination.engine.stat().st_size,
            runtime=self.backend.title,
            runtime_version=built.version,
            build_seconds=round(built.seconds, 3),
            plugin_layers=built.plugin_layers,
            activation_bytes=built.activation_bytes,
            output_bytes=sizes,
            inputs=built.inputs,
            outputs=built.outputs,
            libraries=[str(library) for library in libraries],
            embedded=self.options.embed and bool(libraries),
            load_with=self._load_lines(destination, libraries, built),
            ran=ran,
            layers=output_sizes.layer_totals(self.job.model, self.job.profiles, built.layers),
        )

    def _check_files(self, destination: Destination) -> None:
        """Only now is it known whether the library is among the outputs."""
        job, values = self.job, self.values
        written = [*_outputs(destination, values), values["report"]]
        read = [job.path, *job.own.libraries]
        if asked := {**input_keywords(values), **(verify_keywords(values) or {})}:
            from onnx2trt_plugins.api.input_data import files_read, input_data

            read += files_read(input_data(read_keywords(asked, CompareKeywords)))
        check_outputs([*written, *destination.beside_engines(job.our_libraries)], read)

    def _build(self, destination: Destination, child: process.Child) -> builder.Built:
        job = self.job
        nodes = job.plugin_nodes
        taken: set[str] = set()
        for node in nodes:  # a layer is traced to its node by name
            if not node.name or node.name in taken:
                node.name = job.model.names.fresh(node.name or node.op)
            taken.add(node.name)
        embed_in = f"{destination.name} {self.options}" if self.options.embed else None
        libraries = parser_input.write(job, self.folder / "model.onnx", embed_in)
        if self.options.timing_cache and self.options.timing_cache.exists():
            shutil.copyfile(self.options.timing_cache, self.cache)
        profiles = zip(job.profiles.shapes, job.profiles.values, strict=True)
        build = builder.BuildJob(
            name=f"{destination.name} [{self.report.precision}]",
            model=self.folder / "model.onnx",
            engine=self.engine,
            destination=destination.engine,
            libraries=libraries,
            plugin_nodes=[(node.name, node.op) for node in nodes],
            profiles=[
                {name: (ends.min, ends.opt, ends.max) for name, ends in (shapes | values).items()}
                for shapes, values in profiles
            ],
            options=replace(self.options, timing_cache=self.options.timing_cache and self.cache),
        )
        try:
            return child.call(builder.build, build, progress=self.progress)
        except BuildFailure as failure:
            self.progress("Finding the cause", 0.0)
            message = diagnosis.explain(job, failure, partial(self._build_part, build))
            raise ConversionError(message) from failure

    def _build_part(self, whole: builder.BuildJob, model: Model, deadline: float) -> None:
        """In the place of the whole model, whose files are no longer needed."""
        libraries = parser_input.write(replace(self.job, model=model), whole.model)
        options = replace(whole.options, embed=False)
        part = replace(whole, libraries=libraries, plugin_nodes=[], options=options)
        process.call(self.backend, builder.build, part, deadline=deadline)

    def _write(self, destination: Destination, built: builder.Built) -> list[Path]:
        """No file takes its place until all are written. Returns the libraries to load."""
        job = self.job
        copies = dict.fromkeys(destination.engines[1:], self.engine)
        if self.options.timing_cache and self.cache.exists():
            copies[self.options.timing_cache] = self.cache
        libraries = [destination.engine.with_name(path.name) for path in job.our_libraries]
        copies |= destination.beside_engines(job.our_libraries)
        with ExitStack() as stack:
            scratch.sync(stack.enter_context(scratch.atomic(destination.engine, self.engine)))
            for target, source in copies.items():
                scratch.sync(shutil.copyfile(source, stack.enter_context(scratch.atomic(target))))
            if destination.repository:
                batch = output_sizes.max_batch(job.model, job.profiles, built.inputs)
                count = len(job.profiles.shapes)
                text = triton.config_text(
                    destination.name, built.inputs, built.outputs, batch, count
                )
                config = triton.config_path(destination.repository, destination.name)
                stack.enter_context(scratch.atomic(config)).write_text(text, encoding="ascii")
            if saved := self.values["save_onnx"]:
                job.save(saved, self.report)
        return libraries + job.own.libraries

    def _load_lines(
        self, destination: Destination, libraries: list[Path], built: builder.Built
    ) -> dict[str, str]:
        arguments = self.backend, destination.engine, libraries, self.options
        ours = sum(count for op, count in self.report.plugins.items() if op in OPS)
        lines = {
            "python": load_snippets.python_lines(*arguments, stock=built.plugin_layers > ours),
            "trtexec": load_snippets.timing_line(*arguments, self._opt_shapes(built)),
        }
        if destination.repository:
            folder = destination.engines[-1].parent
            served = [folder / path.name for path in self.job.our_libraries]
            served = [] if self.options.embed else served + self.job.own.libraries
            host_code = load_snippets.needs_host_code(libraries, self.options)
            lines["triton"] = triton.server_line(destination.repository, served, host_code)
        return lines

    def _opt_shapes(self, built: builder.Built) -> dict[str, tuple[int, ...]]:
        """Of the first profile, for the inputs that the engine leaves open."""
        profiles = self.job.profiles
        first = profiles.shapes[0] | profiles.values[0] if profiles.shapes else {}
        dynamic = (x.name for x in built.inputs if -1 in x.shape or x.is_shape_tensor)
        return {name: first[name].opt for name in dynamic}
