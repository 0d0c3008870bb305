"""The part of a build that only text models have: the head, the longest input, and texts as samples."""

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np

from engine.accuracy.baseline import Baseline, take_baseline
from engine.control import Run
from engine.description import Description, TextInfo
from engine.errors import InvalidInput, InvalidModel, InvalidOptions
from engine.ir.graph import Graph
from engine.pipeline.text_samples import MOST_TEXTS, sample_tokens
from engine.runtime.plan import Plan
from engine.text.builtin_texts import PAIRS, TEXTS
from engine.text.folder import Folder, Normalize
from engine.text.model import Conventions, TextModel, Tokens
from engine.text.tasks import Task, find_task

_LONGEST_PROBE = 1024
_BUILT_IN = "accuracy was measured on built-in texts, which may differ from yours. Upload samples."


@dataclass(frozen=True)
class Prepared:
    model: TextModel
    source: Graph
    """The model as it came."""
    baseline: Baseline
    warnings: list[str]

    def described(self, description: Description) -> Description:
        """With the model's own inputs and outputs."""
        outputs = description.accuracy.outputs
        own = {name: found for name, found in outputs.items() if name != self.model.info.output}
        self.model.info = self.model.info.model_copy(update={"tensor_accuracy": own})
        changes = {
            "inputs": list(self.source.inputs),
            "outputs": list(self.source.outputs),
            "warnings": [*self.warnings, *description.warnings],
            "text": self.model.info,
        }
        return description.model_copy(update=changes)


def read_task(source: Graph, folder: str | PathLike[str] | None, pooling: str | None) -> Task | None:
    if folder is not None:
        return find_task(source, Folder.read(folder), pooling)
    if pooling:
        raise InvalidOptions(
            '"pooling" applies to texts, so it needs the model\'s folder with its tokenizer.json.'
        )
    return None


def prepare(task: Task, reference: Plan, samples: Sequence[Any], *, predictable: bool) -> Prepared:
    source, model, warnings = task.source, _text_model(task, task.folder), list(task.warnings)
    _complete_info(model, task, task.folder, reference)

    samples = [samples] if isinstance(samples, str | Mapping) else samples
    texts = sample_tokens(model, source.inputs, samples or (PAIRS if "rerank" in model.info.tasks else TEXTS))
    if len(texts) == MOST_TEXTS != len(samples):
        warnings.append(f"accuracy was measured on {MOST_TEXTS} texts, chosen from all over the samples.")
    feeds = [model.feed([text]) for text in texts]
    baseline = take_baseline(task.graph, reference, feeds, predictable=predictable)
    example = model.own_inputs(model.feed(model.tokenize(TEXTS[4:5])))
    baseline = replace(baseline, example=example, origin="uploaded" if samples else "synthetic")
    return Prepared(model, source, baseline, warnings + [_BUILT_IN] * (not samples))


def _text_model(task: Task, folder: Folder) -> TextModel:
    prompts = {name: prompt or "" for name, prompt in (folder.pipeline_config.prompts or {}).items()}
    if (default := folder.pipeline_config.default_prompt_name) not in (None, *prompts):
        raise InvalidModel(
            f'"config_sentence_transformers.json" lacks its default prompt, "{default!s:.80}".'
        )
    info = TextInfo(
        tasks=[],
        output=task.graph.outputs[-1].name,
        size=0,
        max_tokens=folder.max_tokens,
        pooling="+".join(task.pooling.modes) if task.pooling else None,
        normalized=bool(task.steps) and isinstance(task.steps[-1], Normalize),
        function=task.function,
        prompts=prompts,
        default_prompt_name=default,
    )
    conventions = Conventions(
        lowercases=folder.encoder_config.do_lower_case,
        cuts_left=folder.tokenizer_config.truncation_side == "left",
        pools_prompt=not task.pooling or task.pooling.include_prompt,
        first_position=folder.model_config.first_position,
    )
    return TextModel(info, task.inputs, conventions, np.frombuffer(folder.tokenizer, np.uint8))


def _complete_info(model: TextModel, task: Task, folder: Folder, reference: Plan) -> None:
    """Adds what only running the model can tell: the size of an answer, and where its position table ends."""
    tokenizer, stated = model.tokenizer, folder.max_tokens
    [[word, *_]], shortest = tokenizer.split(["a"]), tokenizer.pair.length + 2
    if stated < shortest:
        raise InvalidModel(f"the folder allows {stated} tokens, which leaves no room for a text.")

    def answer(length: int) -> Any:
        tokens = Tokens(*tokenizer.single.fill([[word] * (length - tokenizer.single.length)]))
        return reference.run(model.feed([tokens]), Run())[model.info.output]

    def fails(length: int) -> bool:
        try:
            answer(length)
        except InvalidInput:
            return True
        return False

    try:
        [vector] = answer(shortest)
    except InvalidInput as error:
        raise InvalidModel(
            f"the model does not run on its tokenizer's output: it fails in {error}"
        ) from error
    longest = min(stated, _LONGEST_PROBE)
    limit = bisect.bisect_left(range(longest), True, shortest, key=fails) - 1 if fails(longest) else stated

    changes: dict[str, Any] = {"size": vector.size, "max_tokens": limit, "tasks": ["embed"]}
    if task.function:
        names = folder.model_config.id2label or {}
        labels = [str(names.get(index, f"LABEL_{index}")) for index in range(vector.size)]
        counts = Counter(labels)  # Scores go by label, so each must differ.
        changes["labels"] = [f"{its}_{index}" if counts[its] > 1 else its for index, its in enumerate(labels)]
        changes["tasks"] = ["rerank", "classify"] if vector.size == 1 else ["classify"]
    elif not task.steps:
        changes["normalized"] = bool(abs(np.linalg.norm(vector) - 1) < 1e-3)
    model.info = model.info.model_copy(update=changes)
