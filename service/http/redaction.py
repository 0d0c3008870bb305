"""What an inference key may read about a network: nothing that was computed from a sample's or a weight's size."""

import re
from typing import Any, TypeVar

from engine import Accuracy, LayerInfo, RaisedLayer, TaskInfo
from service.wire.schemas import Candidate, Job, Network, NetworkPage

# A name in quotes, or a number that stands by itself, unlike the one in "float16".
_NAME_OR_NUMBER = re.compile(r'("[^"]*")|(?<![\w.])-?\d+([.,]\d+)*(e[-+]?\d+)?')
_Explained = TypeVar("_Explained", LayerInfo, RaisedLayer, Candidate)


def redacted_network(network: Network) -> Network:
    changes = {
        "layers": [_with_plain_reason(layer) for layer in network.layers],
        "accuracy": _accuracy(network.accuracy),
        "text": _task(network.text),
        "image": _task(network.image),
        "warnings": [_without_figures(warning) for warning in network.warnings],
    }
    return network.model_copy(update=changes)


def redacted_page(page: NetworkPage) -> NetworkPage:
    entries = [
        entry.model_copy(update={"accuracy": entry.accuracy and _accuracy(entry.accuracy)})
        for entry in page.networks
    ]
    return page.model_copy(update={"networks": entries})


def redacted_job(job: Job) -> Job:
    network = job.network and redacted_network(job.network)
    comparison = job.comparison
    if comparison is not None:
        candidates = [_with_plain_reason(candidate) for candidate in comparison.candidates]
        comparison = comparison.model_copy(update={"winner": network, "candidates": candidates})
    error = job.error and "the job failed. The cause may quote a sample, so only a full key can read it."
    return job.model_copy(update={"network": network, "comparison": comparison, "error": error})


def redacted_graph(dot: str) -> str:
    """A layer's tooltip is its reason."""
    return re.sub(r', tooltip="(\\.|[^"\\])*"', "", dot)


def _with_plain_reason(explained: _Explained) -> _Explained:
    return explained.model_copy(update={"reason": explained.reason and _without_figures(explained.reason)})


def _without_figures(sentence: str) -> str:
    return _NAME_OR_NUMBER.sub(lambda found: found[1] or "(hidden)", sentence)


def _accuracy(accuracy: Accuracy) -> Accuracy:
    hidden = {"min": None, "max": None}
    changes = {
        "inputs": {name: sampled.model_copy(update=hidden) for name, sampled in accuracy.inputs.items()},
        "outputs": _outputs(accuracy.outputs),
        "raised": [_with_plain_reason(layer) for layer in accuracy.raised],
    }
    return accuracy.model_copy(update=changes)


def _task(info: TaskInfo | None) -> TaskInfo | None:
    return info and info.model_copy(update={"tensor_accuracy": _outputs(info.tensor_accuracy)})


def _outputs(outputs: dict[str, Any]) -> dict[str, Any]:
    """Divided by the relative error, the absolute one gives the size of a sample's answer."""
    return {name: output.model_copy(update={"max_abs_error": None}) for name, output in outputs.items()}
