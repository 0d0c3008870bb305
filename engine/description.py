"""What a built network says about itself. The field names are those of the HTTP interface."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, computed_field


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Quantization(_Frozen):
    """real = scale * (stored - zero_point)"""

    scale: float
    zero_point: int


class TensorInfo(_Frozen):
    name: str
    dtype: str
    """A NumPy name or `string`; or `sequence<T>`, `optional<T>` or `map<K,T>` of those."""
    shape: list[int | str | None] | None
    """A size, a name or null for each dimension. Null when the model gives no rank."""
    quantization: Quantization | None = None
    signature_name: str | None = None
    """What a TFLite model's signature calls it. A request may use this in place of `name`."""
    default: Literal["zeros"] | None = None
    """Given for an input that a request may leave out, such as the state at the start of a sequence."""


class LayerInfo(_Frozen):
    name: str
    op: str
    backend: str
    dtype: str
    """The type in which the layer reads its first data input (its output's, if it has none)."""
    output_dtype: str
    weight_dtype: str | None
    kernel: str
    partition: int
    inputs: list[str]
    outputs: list[str]
    sources: list[str]
    """The nodes of the uploaded model that this layer stands for."""
    reason: str | None
    """Why the layer is not in the requested dtype or on the first-choice backend."""
    parent: str | None = None
    """The If, Loop or Scan that the layer is inside."""
    body: str | None = None
    """Which of its parent's bodies: `then_branch`, `else_branch` or `body`."""


class Summary(_Frozen):
    partitions: int
    weight_bytes_before: int
    weight_bytes_after: int
    weight_bytes_by_dtype: dict[str, int]
    precision: str | None = None
    """What the weight matrices and tables are, commonest first, such as `int8+fp16`. Null without weights."""


class OutputAccuracy(_Frozen):
    """One output against the unmodified model's. A measure that is not finite is null."""

    relative_error: float | None = None
    """The worst of: all the examples together, the median example, and each column of a narrow output."""
    overall_error: float | None = None
    """Of all its numbers as one vector."""
    worst_example_error: float | None = None
    least_max_error: float | None = None
    """The tightest `max_error` that it meets, which also counts the worst example and changes of the top class."""
    max_abs_error: float | None = None
    cosine: float | None = None
    worst_sample: int
    top1_agreement: float | None = None
    """Given for outputs that look like class scores."""


class SampledInput(_Frozen):
    shapes: list[list[int]]
    min: float | None
    max: float | None


class RaisedLayer(_Frozen):
    """A layer that the samples showed must be wider than was asked."""

    name: str
    sources: list[str]
    reason: str
    cost: float | None
    """The error with this layer alone lowered; null when it is not finite or was not measured."""
    dtype: str = "float32"
    """What it was raised to. An int8 layer goes to 16 bits first, if those were asked for too."""
    weight_dtype: str | None = None
    """The narrow dtype that its weights keep, if only its data was raised."""
    examples: int | None = None
    """How many examples the search decided on. Null if it was not the search that raised the layer."""


class HeldOut(_Frozen):
    """The worst output's figures on the examples that neither calibration nor the search saw."""

    examples: int
    relative_error: float | None
    cosine: float | None
    top1_agreement: float | None


class Divergence(_Frozen):
    """A decoder's next-token distribution against the original's, on texts that were held out."""

    kl: float
    """The mean KL divergence, in nats."""
    top1_agreement: float
    perplexity_rise: float
    """As a share: 0.01 is 1%."""
    tokens: int


class Accuracy(_Frozen):
    samples: Literal["uploaded", "synthetic", "none"]
    relative_error: float | None
    """That of the worst output. With enough examples, the figures leave out those that int8 was calibrated on."""
    max_error: float | None
    min_cosine: float | None = None
    min_top1_agreement: float | None = None
    max_kl: float | None = None
    divergence: Divergence | None = None
    """Given for a decoder."""
    outputs: dict[str, OutputAccuracy]
    inputs: dict[str, SampledInput]
    raised: list[RaisedLayer]
    held_out: HeldOut | None = None
    """Null when the examples were too few to divide, or the search needed all of them."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cosine(self) -> float | None:
        """That of the worst output."""
        return least(output.cosine for output in self.outputs.values())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def top1_agreement(self) -> float | None:
        """That of the worst output that looks like class scores."""
        return least(output.top1_agreement for output in self.outputs.values())


def least(figures: Iterable[float | None]) -> float | None:
    return min((figure for figure in figures if figure is not None), default=None)


class Batching(_Frozen):
    """Whether requests may be merged along dimension 0 of every input, and split along that of every output."""

    safe: bool
    reason: str | None


class TaskInfo(_Frozen):
    """What a network that was built with its model's folder does with a text or an image."""

    tasks: list[str]
    """The first is the one that the model was made for."""
    modality: Literal["text", "image"] = "text"
    output: str
    """The name of an input's answer in `accuracy.outputs`."""
    size: int
    """How many numbers an answer has, or has for each token."""
    max_tokens: int | None = None
    """Special tokens count too."""
    image_size: tuple[int, int] | None = None
    """The height and the width to which an image is brought."""
    truncate: bool = False
    """Whether a longer text is cut, for a request that does not say."""
    pooling: str | None = None
    """Null if the model gives one row for each text itself."""
    normalized: bool = False
    function: Literal["softmax", "sigmoid", "none"] | None = None
    """What makes a classifier's scores of its logits."""
    labels: list[str] = []
    entailment: int | None = None
    """Which of the labels says that one text follows from another. Such a model can take a request's own labels."""
    logits: str | None = None
    """The model's own output that holds them."""
    token_vectors: str | None = None
    """Likewise."""
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    tensor_accuracy: dict[str, OutputAccuracy] = {}
    """The errors of the model's own outputs, which tensor requests get."""

    @property
    def generates(self) -> bool:
        return "complete" in self.tasks


class Description(_Frozen):
    options: dict[str, Any]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    layers: list[LayerInfo]
    summary: Summary
    accuracy: Accuracy
    batching: Batching
    warnings: list[str]
    task: TaskInfo | None = None
    outdated: list[str] = []
    """For a network of an earlier edition, where today's rules would build it otherwise."""

    @property
    def text(self) -> TaskInfo | None:
        return self.task if self.task and self.task.modality == "text" else None


class BackendInfo(_Frozen):
    id: str
    available: bool
    reason: str | None
    dtypes: list[str]
    device: str
