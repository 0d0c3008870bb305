"""An optimized network, as its users hold it."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from engine.control import Run, RunControl
from engine.description import Accuracy, Batching, Summary, TensorInfo
from engine.encoding.encoder import DEVICE_TOKENS, Encoder, Item, batches, group_by_length
from engine.errors import EngineError, InvalidInput, TooLarge
from engine.generation.generator import Generator
from engine.generation.model import Decoder
from engine.ir.dtypes import Array
from engine.runtime.dot import to_dot
from engine.runtime.runner import Runner, RunResult
from engine.saving import Parts, read_parts, write_parts
from engine.text.model import TextModel
from engine.text.reading import Text, Tokens

_TOKENS_PER_THREAD = 1024


class Network(Runner):
    """Made by `optimize` or `load`. Safe to use from several threads."""

    def __init__(self, parts: Parts) -> None:
        encoder = parts.encoder
        super().__init__(
            parts.description,
            parts.plan,
            parts.alarms,
            parts.threads,
            parts.compile_float32,
            encoder.completed if encoder else None,
        )
        self.encoder: Encoder | None = encoder
        """Given if the network was built with its model's folder."""
        self.text = encoder if isinstance(encoder, TextModel) else None
        self.predictable = parts.predictable
        """Whether the shapes of the inputs alone decide how long a run takes."""
        self._parts = parts
        self.generator: Generator | None = None
        """Given for a decoder."""
        if isinstance(encoder, Decoder):
            this = weakref.proxy(self)  # A cycle would keep the weights until the next collection.
            self.generator = Generator(encoder, lambda *step: this._run_step(*step))
        if self.text and self.may_wait:
            self.text.threads = parts.threads
            with suppress(EngineError):  # A request will meet the same fault, and report it.
                parts.plan.join_texts(self.text.trial_texts(has_independent_rows=self.batching.safe))

    @property
    def text_batching(self) -> str:
        """How texts of different lengths share a run: "packed", "padded", or not at all, which is "by length"."""
        joined = self._parts.plan.joined_texts
        return joined.how if joined else "packed" if self.packs else "by length"

    @property
    def memory_bytes(self) -> int:
        return super().memory_bytes + (self.generator.memory_bytes if self.generator else 0)

    def release_float32(self) -> None:
        """Also the cache of finished conversations, which is as easily made again."""
        super().release_float32()
        if self.generator:
            self.generator.release_idle()

    @property
    def inputs(self) -> list[TensorInfo]:
        return self.description.inputs

    @property
    def outputs(self) -> list[TensorInfo]:
        return self.description.outputs

    @property
    def summary(self) -> Summary:
        return self.description.summary

    @property
    def accuracy(self) -> Accuracy:
        return self.description.accuracy

    @property
    def batching(self) -> Batching:
        return self.description.batching

    @property
    def warnings(self) -> list[str]:
        return self.description.warnings

    def example_inputs(self) -> dict[str, Array] | None:
        """A made-up request that the model accepts, if one was found. It is never an uploaded sample."""
        example = self._parts.example
        return None if example is None else {name: np.array(value) for name, value in example.items()}

    def execute_items(
        self,
        items: Sequence[Item],
        outputs: Sequence[str],
        *,
        control: RunControl | None = None,
        rerun: bool = True,
        on_one_thread: bool = False,
    ) -> RunResult:
        """One run for all the items. Each output is a list, with the row that each item gets alone.

        Those of one length share a feed only if the network's rows are proved to stay apart.
        """
        assert self.encoder is not None
        feed = self.encoder.feed
        # To be dealt evenly to the threads.
        shares = self._parts.threads if self.packs and not on_one_thread else 1
        groups = group_by_length(items, shares if self.batching.safe else len(items))
        result = None
        if len(groups) < len(items):
            feeds = [feed([items[index] for index in group]) for group in groups]
            with suppress(TooLarge):
                result = self.execute_each(
                    feeds, outputs, control=control, rerun=rerun, on_one_thread=on_one_thread
                )
        # With a feed each, only the item at fault is run in float32, or is too large.
        if result is None or result.overflowed:
            groups, feeds = [[index] for index in range(len(items))], [feed([item]) for item in items]
            result = self.execute_each(
                feeds, outputs, control=control, rerun=rerun, on_one_thread=on_one_thread
            )
        rows: dict[str, list[Any]] = {name: [None] * len(items) for name in outputs}
        for name, values in result.outputs.items():
            for group, value in zip(groups, values, strict=True):
                for index, row in zip(group, () if value is None else value, strict=False):
                    rows[name][index] = row
        return replace(result, outputs=rows)

    def run_texts(
        self, texts: Sequence[Text], *, prompt_name: str | None = None, truncate: bool | None = None
    ) -> Array:
        """A vector, or a row of scores, for each text or pair."""
        model, threads = self._text_model(), self._parts.threads
        given = [texts] if isinstance(texts, str) else texts
        tokens = model.tokenize(given, prompt_name=prompt_name, truncate=truncate)
        answers = np.empty((len(tokens), model.info.size), np.float32)
        budget = (DEVICE_TOKENS, 1) if self.may_wait else (_TOKENS_PER_THREAD * threads, threads)
        for batch in batches(tokens, *budget):
            answers[batch] = self.execute_texts([tokens[index] for index in batch]).outputs[model.info.output]
        return answers

    def execute_texts(self, texts: Sequence[Tokens], **how: Any) -> RunResult:
        """`execute_items`, for the one output that has a row of one size for each text."""
        info = self._text_model().info
        if "entities" in info.tasks:
            raise InvalidInput("this model gives scores for each token. Use `execute_items`.")
        result = self.execute_items(texts, [info.output], **how)
        rows = [np.full(info.size, np.nan) if row is None else row for row in result.outputs[info.output]]
        return replace(result, outputs={info.output: np.array(rows, np.float32)})

    def save(self, folder: str | PathLike[str]) -> None:
        """Writes files that `load` maps. They suit only an engine with the same `fingerprint()`."""
        write_parts(Path(folder), self._parts)

    def to_dot(self) -> str:
        return to_dot(self.description)

    def export_onnx(self, path: str | PathLike[str]) -> None:
        """Writes the lowered graph as standard ONNX; beyond 2 GB, its weights go to `<path>.data`."""
        from engine.onnx_io.export import export
        from engine.passes.converters import insert_converters
        from engine.passes.decoder.exporting import with_cache_ports

        graph, own = self._parts.placed(), len(self.outputs)
        if self.generator:
            graph = with_cache_ports(graph)
        elif self.encoder:  # The layers after the model's own outputs suit only texts without padding.
            constants = {**graph.constants, **self.encoder.neutral_inputs}
            graph = replace(
                graph, inputs=tuple(self.inputs), outputs=graph.outputs[:own], constants=constants
            )
            graph = replace(graph, results=graph.results[:own]).pruned()
        export(insert_converters(graph, {}), Path(path))

    def _run_step(self, feed: dict[str, Any], control: RunControl | None, is_wide: bool) -> RunResult:
        plan, run = self._float32_plan() if is_wide else self._plan, Run(control)
        results = plan.run(feed, run)
        is_spoilt = not is_wide and (
            self._alarms.inside(run) or self._alarms.in_outputs(results, self._products)
        )
        return RunResult({} if is_spoilt else results, plan.layers, {}, [], overflowed=bool(is_spoilt))

    def _text_model(self) -> TextModel:
        if self.generator:
            raise InvalidInput("this model generates text. Use its `generator`.")
        if self.text is None:
            raise InvalidInput("the network has no tokenizer. Build it with its model's folder as `text`.")
        return self.text


def load(folder: str | PathLike[str], *, threads: int | None = None, isolated: bool = False) -> Network:
    """If `isolated`, code that we did not write runs in child processes, where its faults cost one run."""
    return Network(read_parts(Path(folder), threads, isolated=isolated))
