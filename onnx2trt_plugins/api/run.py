"""`run`: one model or engine on real data, and what it finds there."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from polygraphy.logger import G_LOGGER
from typing_extensions import Unpack

from onnx2trt_plugins import scratch
from onnx2trt_plugins.api.input_data import files_read, input_data
from onnx2trt_plugins.api.keywords import Values, filled, read_keywords
from onnx2trt_plugins.api.options import RunKeywords
from onnx2trt_plugins.api.paths import PathLike, check_outputs
from onnx2trt_plugins.compare.criteria import Criteria
from onnx2trt_plugins.compare.images import open_upright
from onnx2trt_plugins.compare.runners import OnnxSide, is_engine, selects_boxes
from onnx2trt_plugins.compare.trained_size import at_size
from onnx2trt_plugins.engine import backend_choice, process
from onnx2trt_plugins.engine.library import library_path
from onnx2trt_plugins.errors import UsageError
from onnx2trt_plugins.passes.add_nms.suggestion import suggestion_of_nms
from onnx2trt_plugins.predict import files
from onnx2trt_plugins.predict.batches import Batch, RunJob, batches, send_engine_batches
from onnx2trt_plugins.predict.decode import Decoder, Reading
from onnx2trt_plugins.predict.draw import draw
from onnx2trt_plugins.predict.metadata import Metadata
from onnx2trt_plugins.predict.results import Result, Run
from onnx2trt_plugins.predict.summary import summarize

Arrays = dict[str, np.ndarray]
OnResult = Callable[[Result, Arrays], None]


def run(model: PathLike, **keywords: Unpack[RunKeywords]) -> Run:
    """Run an ONNX file or an engine. There is one result for each photo, or case of other data.

    The keywords are the options of the command, and `on_result`: a function that gets each result
    as it is made, with the model's own arrays for it.
    """
    done = Run([], {}, [])
    on_result = keywords.get("on_result")

    def keep(result: Result, outputs: Arrays) -> None:
        done.results.append(result)
        done.outputs = outputs
        if on_result:
            on_result(result, outputs)

    done.notes = stream(model, read_keywords(keywords, RunKeywords), keep)
    return done


def stream(model: PathLike, values: Values, on_result: OnResult) -> list[str]:
    """`run` without keeping any result. Gives the notes."""
    path, data, output = Path(model), input_data(values), values["output"]
    if output and Path(output).suffix.lower() not in files.WRITERS:
        raise UsageError(f"-o {output}: the name must end in .json or .npz")
    if (values["scores"] or values["labels"]) and not values["boxes"]:
        raise UsageError("--scores and --labels need --boxes")
    side = None if is_engine(path) else OnnxSide(path)
    libraries = list(map(Path, values["plugin_libs"]))
    read = [path, *libraries, *files_read(data), *(side.model.data_files if side else ())]
    check_outputs([output], [*read, values["names"]])
    folder = files.PictureFolder(Path(values["draw"]), read) if values["draw"] else None
    shapes = (values["min_shapes"], values["opt_shapes"], values["max_shapes"])
    reading = _reading(values, side)
    if side and not any(shapes) and not side.profiles.shapes:
        data = at_size(data, side.inputs, reading.metadata.image_size)
    job = RunJob(path, shapes, data, libraries, pictures=folder is not None)
    with ExitStack() as stack:
        write = None
        if output:
            temporary = stack.enter_context(scratch.atomic(output))
            write = stack.enter_context(files.WRITERS[Path(output).suffix.lower()](temporary))
        reporter = _Reporter(reading, folder, write, on_result)
        if side:
            with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
                for batch in batches(side, job):
                    reporter.report(batch)
        else:
            _run_engine(job, values["backend"], reporter.report)
    notes = list(reporter.notes)
    if side and (hint := suggestion_of_nms(side.model, side.profiles.shapes)):
        notes.append(f"{hint} That is an option of `rewrite` and `convert`.")
    return notes


def _reading(values: Values, side: OnnxSide | None) -> Reading:
    metadata = Metadata.of(side.model) if side else Metadata()
    if values["names"]:
        given = Metadata.read(Path(values["names"]))
        if not given.names:
            raise UsageError(f"--names: {values['names']} holds no class names")
        metadata = replace(metadata, **{key: x for key, x in vars(given).items() if x})
    criteria = filled(Criteria, values, selects_boxes=not side or selects_boxes(side.model.graph))
    return Reading(criteria, metadata, values["score_threshold"], values["box_format"])


def _run_engine(job: RunJob, backend: str | None, report: Callable[..., Any]) -> None:
    chosen = backend_choice.choose_to_run(backend, job.model, verb="run")
    job = replace(job, libraries=[library_path(), *job.libraries])
    with scratch.folder() as folder, process.Child(chosen, folder) as child:
        child.call(send_engine_batches, job, progress=report)


class _Reporter:
    """Takes each batch apart into results, and saves them."""

    def __init__(
        self,
        reading: Reading,
        folder: files.PictureFolder | None,
        write: files.Write | None,
        on_result: OnResult,
    ) -> None:
        self._reading, self._folder = reading, folder
        self._write, self._on_result = write, on_result
        self._names: set[str] = set()
        self.notes: dict[str, None] = {}

    def report(self, batch: Batch) -> None:
        if self._folder and not batch.placements:
            raise UsageError("--draw: no input of this model holds an image")
        if batch.seeded:
            self.notes[f"No --input gave {', '.join(batch.seeded)}: the values were random."] = None
        decoder = Decoder(batch, self._reading)
        images = self._images(batch, decoder)
        for image in images:
            outputs = decoder.outputs_of(image)
            result = self._result(batch, image)
            decoder.fill(result, image)
            for name, value in outputs.items():
                if name not in decoder.decoded:
                    result.summaries[name] = summarize(value, self._reading.metadata.names)
            if self._folder and image is not None:
                picture = open_upright(result.file) if result.file else batch.pictures[image]
                draw(picture, result.detections or ())
                result.picture = self._folder.save(picture, result.name)
            if self._write:
                self._write(result, outputs, batch.is_only and len(images) == 1)
            self._on_result(result, outputs)

    def _images(self, batch: Batch, decoder: Decoder) -> Sequence[int | None]:
        """A batch of arrays stays whole, as None, unless there is something to tell of each."""
        has_photos = any(placement.file for placement in batch.placements)
        if batch.placements and (has_photos or decoder.decoded or self._folder):
            return range(len(batch.placements))
        return [None]

    def _result(self, batch: Batch, image: int | None) -> Result:
        if image is None:
            return Result(self._unique(batch.label))
        file, (width, height) = batch.placements[image].file, batch.placements[image].size
        position = f"[{image}]" if batch.size > 1 else ""
        name = file.name if file else batch.label + position
        return Result(self._unique(name), file, width, height)

    def _unique(self, name: str) -> str:
        path, number = Path(name), 1
        while name in self._names:
            number += 1
            name = f"{path.stem}-{number}{path.suffix}"
        self._names.add(name)
        return name
