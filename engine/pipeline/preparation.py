"""The part of a build that only a model with a folder has: finding its task, and texts or images as samples."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np

from engine.accuracy.baseline import Baseline, take_baseline
from engine.control import Run
from engine.description import Description, TaskInfo, TensorInfo
from engine.encoding.encoder import MOST_SAMPLES, Encoder, Input, Item
from engine.encoding.folder import Folder
from engine.errors import InvalidInput, InvalidModel, InvalidOptions
from engine.images.model import ImageModel, takes_images
from engine.images.preprocessing import describes_images, read_preprocessing
from engine.ir.graph import Graph
from engine.options import TEXT_OPTIONS, Options
from engine.passes.decoder.uncached import without_cache
from engine.runtime.plan import Plan
from engine.tasks import TASKS
from engine.tasks.base import Candidate
from engine.tasks.head import Head
from engine.text import fitting
from engine.text.builtin_texts import TEXTS
from engine.text.model import TextModel
from engine.text.settings import TOKENIZER

Samples = Sequence[Any] | Callable[[Sequence[TensorInfo], TaskInfo | None], Sequence[Any]]
"""Or a function that reads them, given what the model takes."""

_BUILT_IN = {
    "text": "accuracy was measured on built-in texts, which may differ from yours. Upload samples.",
    "image": "accuracy was measured on made-up scenes, which are not photographs. Upload a folder of yours as samples.",
}
_WITHOUT_FOLDER = "To serve its tensors, upload the model file alone."


@dataclass
class Extended:
    """A model with its task's layers."""

    source: Graph
    """The model as it came."""
    graph: Graph
    encoder: Encoder
    kept_in_float32: Mapping[str, str]
    folder: Folder
    options: Options

    def baseline(self, reference: Plan, samples: Samples, *, predictable: bool) -> Baseline:
        """The answer and the model's own outputs are held to the budget."""
        encoder = self.encoder
        self._complete_info(reference)
        given = read_samples(samples, self.source.inputs, encoder.info)
        # The first edition calibrated an NLI model on single texts, and pairs would change its answers.
        took_no_pairs = not self.folder.is_current and encoder.info.entailment is not None
        built_in = TEXTS if took_no_pairs else encoder.built_in_samples()
        items = encoder.sample_items(given or built_in, self.source.inputs)
        baseline = take_baseline(
            self.graph, reference, [encoder.feed([item]) for item in items], predictable=predictable
        )
        warnings = [_BUILT_IN[encoder.modality]] * (not given)
        if len(items) == MOST_SAMPLES != len(given):
            warnings.append(
                f"accuracy was measured on {MOST_SAMPLES} examples, chosen from all over the samples."
            )
        made_up = encoder.items_in(encoder.built_in_samples()[4], self.source.inputs)[0]
        kept = {encoder.info.output, *(info.name for info in self.source.outputs)}
        return replace(
            baseline,
            judged={name: noise for name, noise in baseline.judged.items() if name in kept},
            example=encoder.completed(encoder.own_feed(made_up)),
            origin="uploaded" if given else "synthetic",
            warnings=[*warnings, *baseline.warnings],
        )

    def described(self, description: Description) -> Description:
        """With the model's own inputs and outputs."""
        info = self.encoder.info
        own = {name: found for name, found in description.accuracy.outputs.items() if name != info.output}
        self.encoder.info = info.model_copy(update={"tensor_accuracy": own})
        ports = {"inputs": list(self.source.inputs), "outputs": list(self.source.outputs)}
        return description.model_copy(update={**ports, "task": self.encoder.info})

    def _complete_info(self, reference: Plan) -> None:
        """Adds what only running the model can tell, and then the other tasks that it suits."""
        encoder, info = self.encoder, self.encoder.info

        def answer(item: Item) -> Any:
            return reference.run(encoder.feed([item]), Run())[info.output][0]

        try:
            row = answer(
                fitting.probe(encoder) if isinstance(encoder, TextModel) else encoder.built_in_samples()[0]
            )
        except InvalidInput as error:
            raise InvalidModel(
                f"the model does not run on what its folder makes of an input: it fails in {error}"
            ) from error
        changes: dict[str, Any] = {"size": row.shape[-1]}
        if isinstance(encoder, TextModel):
            changes["max_tokens"] = fitting.longest_text(encoder, answer, self.options)
        if info.function:
            names = self.folder.model_config.id2label or {}
            labels = [str(names.get(index, f"LABEL_{index}")) for index in range(row.shape[-1])]
            counts = Counter(labels)  # Scores go by label, so each must differ.
            changes["labels"] = [
                f"{label}_{at}" if counts[label] > 1 else label for at, label in enumerate(labels)
            ]
        elif not info.pooling:
            changes["normalized"] = bool(abs(np.linalg.norm(row) - 1) < 1e-3)
        info = info.model_copy(update=changes)
        others = [task for task in TASKS if task.suits(info)]
        leading = [task.name for task in others if task.leads(info)]
        tasks = dict.fromkeys([*leading, *info.tasks, *(task.name for task in others)])
        encoder.info = info.model_copy(update={"tasks": list(tasks)})


def read_samples(
    samples: Samples | None, inputs: Sequence[TensorInfo], info: TaskInfo | None
) -> Sequence[Any]:
    if callable(samples):
        return samples(inputs, info)
    return [samples] if isinstance(samples, str | bytes | Mapping) else () if samples is None else samples


def extend(
    source: Graph, path: str | PathLike[str] | None, options: Options, edition: int
) -> tuple[Extended | None, list[str]]:
    """None for a model that takes only tensors. The warnings then say why, if it came with a folder."""
    given = [name for name in TEXT_OPTIONS if getattr(options, name)]
    if path is None:
        if given:
            raise InvalidOptions(
                f'"{given[0]}" applies to texts, so it needs the model\'s folder with its tokenizer.json.'
            )
        return None, []
    folder = Folder(path, edition)
    if folder.is_current and (folder.steps or options.pooling):
        source = without_cache(source)
    head = Head(source)
    is_for_images = takes_images(source.inputs) and describes_images(folder)
    if is_for_images:
        if unused := [name for name in given if name != "pooling"]:
            raise InvalidOptions(f'"{unused[0]}" applies to texts, and this model takes images.')
        head.normalize_pixels(source.inputs[0])
    elif obstacle := fitting.unfillable(source.inputs):
        if given:
            raise InvalidOptions(f'"{given[0]}" applies to texts, and {obstacle}.')
        return None, [f"the network takes only tensors, at /infer, since {obstacle}."]
    else:
        folder.content(TOKENIZER)  # Its absence is the first thing to mend.

    candidate = Candidate(head, folder, options, "image" if is_for_images else "text")
    task, extension = next(
        ((task, found) for task in TASKS if (found := task.extend(candidate))), (None, None)
    )
    if task is None or extension is None:
        outputs = ", ".join(f'"{info.name}" {info.shape}' for info in source.outputs[:5])
        obstacle = f'it gives {outputs}, and not token vectors, an embedding or the "logits" of labels'
        if is_for_images and not given:
            return None, [f"the network takes only tensors, at /infer, since {obstacle}."]
        raise InvalidModel(f"the model cannot serve texts: {obstacle}. {_WITHOUT_FOLDER}")
    graph = head.with_answers(extension.answers)
    answer = graph.outputs[len(source.outputs)].name
    info = TaskInfo(tasks=[task.name], modality=candidate.modality, output=answer, size=0, **extension.facts)  # type: ignore[arg-type]
    encoder: Encoder
    if is_for_images:
        [port] = source.inputs
        encoder = ImageModel(
            info, [Input(port.name, port.dtype, "pixels"), *head.inputs], read_preprocessing(folder)
        )
        encoder.check_fits(port)
    else:
        encoder = fitting.text_model(source.inputs, head.inputs, info, folder, options)
    return Extended(source, graph, encoder, head.kept_in_float32, folder, options), []
