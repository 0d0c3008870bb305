"""The stages of a build, in order. docs/internals/architecture.md follows one layer through them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike

import numpy as np
import onnx

from engine.accuracy.baseline import Baseline, check_samples, take_baseline
from engine.accuracy.budget import Budget
from engine.accuracy.calibration import needs_calibration
from engine.accuracy.guard import protect
from engine.accuracy.holdout import Split
from engine.accuracy.randomness import seeded_reference
from engine.backends import backend_class, check_backends
from engine.batching import find_obstacle, is_predictable, prove_batching
from engine.control import ModelLimits, Run
from engine.description import Description, RaisedLayer
from engine.editions import EDITION, FIRST_EDITION
from engine.encoding.folder import Folder
from engine.errors import InvalidModel, InvalidOptions
from engine.importers import import_model
from engine.ir.control_flow import flattened
from engine.ir.graph import Graph
from engine.ir.precision import Lowering, is_lowered
from engine.network import Network
from engine.options import TEXT_OPTIONS, Options
from engine.passes.decoder import NotFollowed
from engine.passes.lower import keep_in_float32, lower
from engine.pipeline.decoders.building import DecoderBuild, is_for_generation
from engine.pipeline.opening import open_and_simplify
from engine.pipeline.preparation import Samples, extend, read_samples
from engine.pipeline.shortfall import explain_shortfall
from engine.pipeline.verification import Verification
from engine.runtime.alarms import Alarms, floats_in
from engine.runtime.compiler import Build, reference_build
from engine.runtime.host import default_threads
from engine.runtime.reach import nan_sources, steers_by_rounded_values
from engine.runtime.report import summarize
from engine.saving import Parts
from engine.workers import heap

_LARGE_MODEL_BYTES = 1 << 30


def optimize(
    model: str | PathLike[str] | bytes | onnx.ModelProto,
    options: Options | None = None,
    samples: Samples | None = None,
    *,
    text: str | PathLike[str] | None = None,
    threads: int | None = None,
    raised: Sequence[RaisedLayer] = (),
    edition: int = EDITION,
    limits: ModelLimits | None = None,
    progress: Callable[[str, float], None] | None = None,
) -> Network:
    """Builds a network from an ONNX or TFLite model, which is left as it was.

    `samples` are realistic requests, on which accuracy is measured. `raised` is an earlier build's
    `accuracy.raised`: those layers are raised again. `progress` is told the stage and the fraction done.
    `text` is the model's folder, with its tokenizer or preprocessor. The network and `samples` then take texts,
    or the bytes of image files.
    `edition` is for building a stored network again, by the rules that it was first built by.
    """
    options, threads = Options.model_validate(options or {}), threads or default_threads()
    report = progress or (lambda stage, fraction: None)
    lowering, placement = options.lowering, options.placement
    if edition == FIRST_EDITION:
        lowering = replace(lowering, attention="")
    check_backends(placement)

    report("import", 0.0)
    source = import_model(model, limits or ModelLimits(), edition)
    if sum(array.nbytes for array in source.constants.values()) > _LARGE_MODEL_BYTES:
        heap.return_large_blocks_at_once()
    task, about_task = None, list[str]()
    if text is not None and is_for_generation(source, text, options, edition):
        try:
            return DecoderBuild(source, Folder(text, edition), options, threads, report).run(samples, raised)
        except NotFollowed as obstacle:
            if any(getattr(options, name) for name in (*TEXT_OPTIONS, "max_kl")):
                raise InvalidModel(f"the model cannot generate text, since {obstacle}.") from None
            about_task = [
                f"the network takes only tensors, at /infer, and cannot generate, since {obstacle}."
            ]
    elif options.max_kl is not None:
        raise InvalidOptions(
            '"max_kl" is for a decoder that is uploaded with its cache and its folder. Use "max_error".'
        )
    else:
        task, about_task = extend(source, text, options, edition)
    feeds = [] if task else check_samples(source, read_samples(samples, source.inputs, None))
    source = task.graph if task else source
    outdated = [
        *source.outdated,
        *["how it reads its folder and long texts"] * bool(task and edition == FIRST_EDITION),
    ]

    report("simplify", 0.15)
    simplified = open_and_simplify(source, options)
    graph, selectors = simplified.graph, simplified.selectors
    kept = selectors.resolve("keep_fp32", options.keep_fp32)
    predictable = is_predictable(graph)

    report("lower", 0.3)
    reasons = {name: f'keep_fp32 has "{selector}"' for name, selector in kept.items()}
    reasons |= task.kept_in_float32 if task else {}

    def lowered(how: Lowering) -> Graph:
        return protect(keep_in_float32(lower(graph, how), reasons), how)

    as_asked = lowered(lowering)

    report("reference", 0.4)
    reference = seeded_reference(source, threads).plan
    if task:
        baseline = task.baseline(reference, samples or (), predictable=predictable)
    else:
        baseline = take_baseline(source, reference, feeds, predictable=predictable)
    del reference  # It holds a second copy of the weights.
    # Made-up tensors are no guide to real ones, but the built-in texts and scenes are.
    is_realistic = bool(feeds or task)
    baseline = baseline.knowing(graph, has_independent_rows=is_realistic and find_obstacle(graph) is None)
    budget = Budget.of(options.tolerance, as_asked, baseline, is_stored=edition < EDITION)
    calibrates = is_realistic and needs_calibration(as_asked)
    split = Split.of(
        baseline, graph, calibrates=calibrates, counts_choices=budget.min_top1_agreement is not None
    )

    trials = itertools.count()

    def on_trial() -> None:
        report("verify" if (done := next(trials)) else "compile", 0.95 - 4 / (10 + done))

    unquantized = partial(lowered, replace(lowering, quantized=None))
    outcome, policy = Verification(
        source,
        as_asked,
        unquantized,
        placement,
        baseline,
        budget,
        split,
        raised,
        threads,
        on_trial,
        task.encoder if task else None,
    ).run(simplified.policy)
    build = outcome.build
    # Rounding that depends on the batch would hide whether rows interact.
    unsteady = any(backend_class(layer.backend).rounds_by_batch for layer in build.plan.layers)
    steady = reference_build(source, threads).plan if unsteady else build.plan

    description = Description(
        options=options.shown(),
        inputs=list(source.inputs),
        outputs=list(source.outputs),
        layers=build.plan.layers,
        summary=summarize(source, build.final, build.plan.layers),
        accuracy=outcome.accuracy,
        batching=prove_batching(build.placed, steady, baseline),
        outdated=outdated,
        warnings=[
            *(
                f"this network answers as it did when it was stored, and {rule} has been corrected since. "
                "Upload it again for a new one."
                for rule in outdated
            ),
            *about_task,
            *policy.warnings,
            *selectors.warnings,
            *build.warnings,
            *baseline.warnings,
            *split.warnings,
            *outcome.warnings,
            *explain_shortfall(flattened(build.placed), lowering),
        ],
    )
    placed = build.placed
    alarms = _alarms(build, baseline) if options.guard else Alarms()
    description, encoder = (task.described(description), task.encoder) if task else (description, None)
    example = baseline.example and {info.name: baseline.example[info.name] for info in description.inputs}
    return Network(
        Parts(description, build.plan, lambda: placed, alarms, predictable, threads, example, encoder)
    )


def _alarms(build: Build, baseline: Baseline) -> Alarms:
    if not any(map(is_lowered, build.placed.all_layers)):
        return Alarms()
    run = Run()
    for feed in baseline.stacks.feeds if nan_sources(flattened(build.final)) else ():
        build.plan.run(feed, run)
    infinite = {
        name
        for answer in baseline.answers
        for name, value in answer.items()
        if any(np.isinf(array).any() for array in floats_in(value))
    }
    return Alarms(
        True, steers_by_rounded_values(flattened(build.placed)), sorted(infinite), sorted(set(run.nans))
    )
