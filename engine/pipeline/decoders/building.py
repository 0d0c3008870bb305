"""The stages of a decoder's build, in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np

from engine.accuracy.randomness import seeded_reference
from engine.backends import backend_ids
from engine.control import Run, RunControl
from engine.description import Accuracy, Batching, Description, RaisedLayer
from engine.editions import FIRST_EDITION
from engine.encoding.folder import Folder
from engine.errors import InvalidInput, InvalidOptions, NoBackend
from engine.generation.folder import context_of, read_decoder
from engine.generation.generator import Generator
from engine.generation.model import Decoder
from engine.importers.onnx_bodies import open_bodies
from engine.ir import dtypes, step
from engine.ir.dtypes import FLOAT32
from engine.ir.formats import QUANTIZED_FORMATS
from engine.ir.graph import Graph
from engine.ir.operators.cached_attention import CACHED_ATTENTION, KEY, PAGE_TOKENS, values_per_head
from engine.network import Network
from engine.options import TEXT_OPTIONS, Options, Placement
from engine.passes.decoder import NotFollowed, Ports, trace_step
from engine.passes.decoder.tracing import with_one_table
from engine.pipeline.decoders import texts
from engine.pipeline.decoders.divergence import Judge, Measured, compare
from engine.pipeline.decoders.lowering import CACHE, Rungs
from engine.pipeline.decoders.search import Choice, Search
from engine.pipeline.preparation import Samples, read_samples
from engine.placement.assign import Policy
from engine.placement.selectors import Selectors
from engine.runtime.alarms import Alarms
from engine.runtime.compiler import Build, Compiler
from engine.runtime.plan import Plan
from engine.runtime.report import summarize
from engine.runtime.runner import RunResult
from engine.saving import Parts
from engine.text.builtin_texts import TEXTS
from engine.text.settings import read_settings

[_BACKEND] = backend_ids(lambda backend: backend.keeps_cache)
_USUAL_TRIALS = 60  # For the progress of a second search.
_MARGIN = 0.9  # The search aims below the budget, since the texts that it did not see may fare worse.
# Between the step and the model. A file in 16 bits or integers has noise of its own in the reference.
_SAME_KL, _SAME_KL_IF_NARROW = 1e-4, 2e-2
_OWN_TEXTS = (
    "accuracy was measured on text that the model wrote itself, which may differ from yours. Upload samples."
)


def is_for_generation(
    source: Graph, path: str | PathLike[str] | None, options: Options, edition: int
) -> bool:
    """An embedder that is built on a decoder says so in its folder."""
    if path is None or edition == FIRST_EDITION or options.pooling or not Ports.of(source):
        return False
    return not Folder(path, edition).steps


@dataclass(frozen=True)
class DecoderBuild:
    source: Graph
    folder: Folder
    options: Options
    threads: int
    report: Callable[[str, float], None]

    def run(self, samples: Samples | None, earlier: Sequence[RaisedLayer]) -> Network:
        """Raises `NotFollowed` for a model that cannot generate here."""
        source, options, ports = self.source, self.options, Ports.of(self.source)
        assert ports is not None
        self.report("simplify", 0.15)
        settings = read_settings(self.folder)
        graph = trace_step(open_bodies(source), ports, context := context_of(settings, options))
        size = graph.types[graph.results[0]].shape
        model = read_decoder(
            self.folder, settings, context, int((size or ())[-1] or 0), _cached_values(graph)
        )
        compiler, selectors = self._compiler(), Selectors(source, graph)
        kept = selectors.resolve("keep_fp32", options.keep_fp32)
        rungs = Rungs(
            graph, options, {name: f'keep_fp32 has "{selector}"' for name, selector in kept.items()}
        )

        self.report("reference", 0.25)
        original = compiler.build(rungs.graph).plan
        self._check_step(model, ports, original)
        self._check_options()
        given = read_samples(samples, step.INPUTS[:1], model.info)
        is_lowered, calibrates = bool(options.precisions), rungs.ladder[0] in QUANTIZED_FORMATS
        if given and not (found := texts.from_samples(model, given)):
            raise InvalidInput("the samples hold no text of two tokens or more.")
        if not given:
            wanted = texts.Texts.tokens_wanted(calibrates=calibrates) if is_lowered else 0
            found = texts.written_by(model, Generator(model, partial(_run, original)), wanted)
        split, warnings = texts.Texts.divided(found), [_OWN_TEXTS] * (is_lowered and not given)

        self.report("lower", 0.4)
        if calibrates:
            feeds = [model.completed({step.IDS: text[None]}) for text in split.calibrating]
            warnings += rungs.calibrate(feeds, compiler)
        chosen, raised = self._choose(rungs, compiler, Judge(model, original, split.searching), earlier)
        judge = Judge(model, original, split.held_out)

        def verified() -> tuple[Build, Measured]:
            build = compiler.build(
                rungs.lowered(chosen, {_unit(each, rungs): each.reason for each in raised})
            )
            return build, judge.measure(build.plan)

        build, measured = verified()
        if is_lowered and options.guard and not self._fits(measured, 1):
            chosen, raised = self._choose(rungs, compiler, judge, raised, first_trial=_USUAL_TRIALS)
            build, measured = verified()
            warnings.append(
                "the guard needed the held-out texts too, so the divergence may read a little low."
            )
        if split.held_out is split.searching and (raised or calibrates):
            warnings.append(
                "the texts were too few to hold any out, so the divergence may read low. Upload more."
            )
        if is_lowered and not self._fits(measured, 1):
            warnings.append(_over_budget(measured))
        model.decoding = replace(model.decoding, cache_itemsize=dtypes.numpy_dtype(chosen[CACHE]).itemsize)
        accuracy = Accuracy(
            samples="uploaded" if given else "synthetic",
            relative_error=measured.logits.relative_error,
            max_error=None,
            max_kl=options.effective_max_kl,
            min_top1_agreement=options.min_top1_agreement,
            divergence=measured.divergence,
            outputs={step.LOGITS: measured.logits},
            inputs={},
            raised=raised,
        )
        return self._network(model, build, accuracy, [*selectors.warnings, *build.warnings, *warnings])

    def _compiler(self) -> Compiler:
        policy = Policy.of(Placement([_BACKEND]), {})
        if not policy.preferences:
            raise NotFollowed(f"only {_BACKEND} keeps a cache, and {policy.unavailable[_BACKEND]}")
        return Compiler(policy, self.threads)

    def _check_options(self) -> None:
        options = self.options
        if _BACKEND not in (options.backends or [_BACKEND]) or set(options.pin_backends.values()) - {
            _BACKEND
        }:
            raise NoBackend(f'a decoder runs wholly on {_BACKEND}. Leave out "backends" and "pin_backends".')
        ways_out = {
            **{name: "Leave it out" for name in TEXT_OPTIONS if name != "max_tokens"},
            **{
                each.option: 'Use "reduce_fp32_to_int8"' for each in options.precisions if each.max_kl is None
            },
            "max_error": 'Its budget is "max_kl"',
            "min_cosine": 'Its budget is "max_kl"',
        }
        if options.scope != "weights":
            ways_out["scope"] = 'Leave it out, or use "weights"'
        if unsuited := sorted(ways_out.keys() & options.changed().keys()):
            raise InvalidOptions(f'"{unsuited[0]}" does not apply to a decoder. {ways_out[unsuited[0]]}.')

    def _check_step(self, model: Decoder, ports: Ports, original: Plan) -> None:
        """Against the file itself, on a text that crosses a page of the cache."""
        ids = np.array(model.prompt(max(TEXTS, key=len))[: min(PAGE_TOKENS + 8, model.context)])
        [output] = (index for index, info in enumerate(self.source.outputs) if info.name == step.LOGITS)
        whole = replace(
            self.source, outputs=(self.source.outputs[output],), results=(self.source.results[output],)
        )
        try:
            expected = seeded_reference(whole, self.threads).plan.run(ports.feed(ids), Run())[step.LOGITS]
            found = original.run(model.completed({step.IDS: ids[None]}), Run())[step.LOGITS][0]
        except InvalidInput as error:
            raise NotFollowed(f"it does not run on a text: {str(error).rstrip('.')}") from error
        expected = dtypes.convert(expected, FLOAT32).reshape(-1, found.shape[1])
        with np.errstate(all="ignore"):
            kl = compare(expected, found[-len(expected) :], ids[-len(expected) :])[:, 0].mean()
        is_narrow = any(
            array.ndim > 1 and array.size > 1024 and array.itemsize < 4 for array in whole.constants.values()
        )
        if not kl <= (_SAME_KL_IF_NARROW if is_narrow else _SAME_KL):
            raise NotFollowed(
                f"its layers, followed for one token, differ from the whole by a KL divergence of {kl:.2g}. "
                'If it has no input "position_ids", export it with one'
            )

    def _fits(self, measured: Measured, margin: float = _MARGIN) -> bool:
        limit, least = self.options.effective_max_kl, self.options.min_top1_agreement
        found = measured.divergence
        return bool(
            found and (limit is None or found.kl <= limit * margin) and found.top1_agreement >= (least or 0)
        )

    def _choose(
        self,
        rungs: Rungs,
        compiler: Compiler,
        judge: Judge,
        earlier: Sequence[RaisedLayer],
        first_trial: int = 0,
    ) -> tuple[Choice, list[RaisedLayer]]:
        by_dtype = {_dtype_of(rung): rung for rung in rungs.ladder}
        again = [each for each in earlier if _unit(each, rungs) in rungs.first and each.dtype in by_dtype]
        start = rungs.first | {_unit(each, rungs): by_dtype[each.dtype] for each in again}
        if not (self.options.guard and self.options.precisions):
            return start, again
        trials: dict[tuple[object, ...], Measured] = {}

        def measure(choice: Choice, most_tokens: float) -> Measured:
            if (key := (most_tokens, *sorted(choice.items()))) not in trials:
                self.report("verify", 0.9 - 4 / (10 + first_trial + len(trials)))
                trials[key] = judge.measure(compiler.build(rungs.lowered(choice, {})).plan, most_tokens)
            return trials[key]

        chosen, costs = Search(rungs, measure, self._fits).run(start)
        before = measure(start, np.inf)
        reason = "with it lowered too, " + (
            f"the KL divergence was {before.kl:.2g}, which is not safely within the budget"
            if before.divergence
            else "a value overflowed"
        )
        layers = {layer.name: layer for layer in rungs.graph.layers}
        layers[CACHE] = next(layer for layer in rungs.graph.layers if layer.kind == CACHED_ATTENTION)
        known = {_unit(each, rungs): each for each in again}
        return chosen, [
            known[name]
            if rung == start[name]
            else RaisedLayer(
                name=layers[name].name,
                sources=list(layers[name].sources),
                reason=reason,
                cost=costs.get(name),
                dtype=_dtype_of(rung),
            )
            for name, rung in chosen.items()
            if rung != rungs.first[name]
        ]

    def _network(self, model: Decoder, build: Build, accuracy: Accuracy, warnings: list[str]) -> Network:
        description = Description(
            options=self.options.shown(),
            inputs=list(step.INPUTS[:1]),
            outputs=list(build.placed.outputs),
            layers=build.plan.layers,
            summary=summarize(with_one_table(self.source), build.final, build.plan.layers),
            accuracy=accuracy,
            batching=Batching(
                safe=False, reason="a decoder merges completions, and runs tensors as they come"
            ),
            warnings=warnings,
            task=model.info,
        )
        example = {step.IDS: np.array([model.prompt("A")[:1]], np.int64)}
        alarms, placed = Alarms(self.options.guard and bool(self.options.precisions)), build.placed
        return Network(
            Parts(description, build.plan, lambda: placed, alarms, True, self.threads, example, model)
        )


def _run(plan: Plan, feed: Mapping[str, Any], control: RunControl | None, is_wide: bool) -> RunResult:
    return RunResult(plan.run(feed, Run(control)), plan.layers, {}, [], overflowed=False)


def _cached_values(graph: Graph) -> int:
    last = [layer for layer in graph.layers if layer.kind == CACHED_ATTENTION][-1]
    width, depth = (graph.types[last.inputs[KEY]].shape or ())[-1], last.attributes["depth"]
    return int(last.attributes["start"] + width // depth * values_per_head(depth))


def _unit(raised: RaisedLayer, rungs: Rungs) -> str:
    is_attention = any(
        each.name == raised.name and each.kind == CACHED_ATTENTION for each in rungs.graph.layers
    )
    return CACHE if is_attention else raised.name


def _dtype_of(rung: str) -> str:
    return QUANTIZED_FORMATS[rung].dtype if rung in QUANTIZED_FORMATS else rung


def _over_budget(measured: Measured) -> str:
    if measured.divergence is None:
        return "a value overflowed on the held-out texts. Such requests are run again in float32."
    return (
        f"on the held-out texts the KL divergence is {measured.kl:.2g} and "
        f"{measured.divergence.top1_agreement:.1%} of top tokens agree, which is outside the budget."
    )
