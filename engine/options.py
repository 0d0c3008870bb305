"""What a user may ask of the optimizer, the defaults that follow from it, and what each stage is then told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    StrictBool,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from engine.backends import backend_ids
from engine.errors import ConflictingPrecision, InvalidOptions, did_you_mean, what_it_should_be
from engine.ir.formats import INT8_MATRIX, QUANTIZED_FORMATS
from engine.ir.precision import Lowering, Scope
from engine.precisions import PRECISIONS, Precision

TEXT_OPTIONS = ("pooling", "max_tokens", "prompts", "default_prompt", "truncate")
"""These say how a text is read, and nothing about precision."""

_Fraction = Annotated[float, Field(strict=True, ge=0, le=1, allow_inf_nan=False)]


@dataclass(frozen=True)
class Placement:
    backends: Sequence[str] | None = None
    """In order of preference. Without them, layers may also be moved for speed."""


@dataclass(frozen=True)
class Tolerance:
    """The limits that the user gave, and what holds when none of them applies."""

    is_enforced: bool
    max_error: float | None
    min_cosine: float | None
    min_top1_agreement: float | None
    default_max_error: float | None


if TYPE_CHECKING:
    _Precisions = BaseModel
else:
    _Precisions = create_model(
        "_Precisions",
        **{each.option: (StrictBool, Field(False, description=each.summary)) for each in PRECISIONS},
    )


class Options(_Precisions):
    """Optimizer options. A selector is an operator type, or a glob on layer or source-node names."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    scope: Scope | None = None
    """What is lowered. The default is `network` for fp16 and `matmul` for bf16."""
    backends: list[str] | None = None
    """Backends in order of preference. The default is every available one."""
    pin_backends: dict[str, str] = Field(default_factory=dict)
    """Selector to the backend that is tried first. A name beats an operator type."""
    keep_fp32: list[str] = Field(default_factory=list)
    """Selectors of layers that stay in float32."""
    guard: StrictBool = True
    """False applies the rewrite literally: no protective rules, no search, no float32 rerun."""
    max_error: Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)] | None = None
    """Limit on each output's relative L2 error. Defaults: 0.01 fp16, 0.05 bf16, 0.15 int8 and int4."""
    min_cosine: _Fraction | None = None
    """Least mean cosine between each output's vectors and the original's. It replaces the default `max_error`."""
    min_top1_agreement: _Fraction | None = None
    """Least share of rows of scores that keep the original's top choice. It replaces the default `max_error`."""
    max_kl: Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)] | None = None
    """A decoder's budget: the mean KL divergence of its next-token distribution from the original's.

    Defaults: 0.001 fp16, 0.005 bf16, 0.01 int8, 0.15 int4.
    """
    pooling: Literal["mean", "cls", "last", "splade"] | None = None
    """How token vectors become a text's, for a model folder that does not say."""
    max_tokens: Annotated[int, Field(strict=True, gt=0, lt=10**7)] | None = None
    """The longest input, where the folder does not say or says otherwise."""
    prompts: dict[str, str] = Field(default_factory=dict)
    """Prefixes by name, such as e5's `query: `. They join the folder's own."""
    default_prompt: str | None = None
    """The name of the prompt for requests that name none."""
    truncate: StrictBool = False
    """Cut texts that are too long, for requests that do not say."""

    @property
    def precisions(self) -> list[Precision]:
        return [each for each in PRECISIONS if getattr(self, each.option)]

    @property
    def target(self) -> str | None:
        """The 16-bit dtype that was asked for."""
        return next((each.half for each in self.precisions if each.half), None)

    @property
    def effective_scope(self) -> Scope | None:
        return (self.scope or self._default_scope()) if self.target else None

    @property
    def effective_max_kl(self) -> float | None:
        if self.max_kl is not None or self.min_top1_agreement is not None:
            return self.max_kl
        return max((each.max_kl for each in self.precisions if each.max_kl), default=None)

    @property
    def lowering(self) -> Lowering:
        quantized = next((QUANTIZED_FORMATS[each.weights] for each in self.precisions if each.weights), None)
        attention = "int16" if quantized is INT8_MATRIX else ""
        return Lowering(self.target, self.effective_scope, quantized, self.guard, attention)

    @property
    def placement(self) -> Placement:
        return Placement(self.backends)

    @property
    def tolerance(self) -> Tolerance:
        limits = (self.max_error, self.min_cosine, self.min_top1_agreement)
        return Tolerance(self.guard, *limits, self._default_max_error())

    def changed(self) -> dict[str, Any]:
        """The options that differ from their documented defaults, in one canonical spelling.

        Network ids hash this, so its result for given options must never change.
        """
        changed = self.model_dump(exclude_defaults=True)
        if self.target is None or self.scope == self._default_scope():
            changed.pop("scope", None)
        if self.max_error == self._implied_max_error():
            changed.pop("max_error", None)
        if self.keep_fp32:
            changed["keep_fp32"] = sorted(set(self.keep_fp32))
        if self.pin_backends:
            changed["pin_backends"] = dict(sorted(self.pin_backends.items()))
        return changed

    def shown(self) -> dict[str, Any]:
        """`changed()`, with the scope spelt out."""
        return self.changed() | ({"scope": self.effective_scope} if self.target else {})

    def _default_scope(self) -> Scope | None:
        return next((each.scope for each in self.precisions if each.half), None)

    def _implied_max_error(self) -> float | None:
        is_replaced = self.min_cosine is not None or self.min_top1_agreement is not None
        return None if is_replaced else self._default_max_error()

    def _default_max_error(self) -> float | None:
        return max((each.max_error for each in self.lowering.formats), default=None)

    @field_validator("backends")
    @classmethod
    def _known_backends(cls, names: list[str] | None) -> list[str] | None:
        if names is None:
            return None
        if not names:
            raise InvalidOptions(
                f'"backends" is empty. Leave it out, or list some of {", ".join(backend_ids())}.'
            )
        return list(dict.fromkeys(_backend_id(name) for name in names))

    @field_validator("pin_backends")
    @classmethod
    def _known_pins(cls, pins: dict[str, str]) -> dict[str, str]:
        return {selector: _backend_id(name) for selector, name in pins.items()}

    @model_validator(mode="wrap")
    @classmethod
    def _explain_faults(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, Mapping | Options):
            raise InvalidOptions('options must be a JSON object, such as {"reduce_fp32_to_bf16": true}.')
        try:
            options = validate(given)
        except ValidationError as error:
            raise InvalidOptions(" ".join(_explain(fault) for fault in error.errors()[:5])) from None
        for is_half in (True, False):
            first, *others = [each.option for each in options.precisions if bool(each.half) == is_half] or [
                ""
            ]
            if others:
                raise ConflictingPrecision(
                    f"{first} and {others[0]} cannot both be true. Choose one of them."
                )
        return options


def _backend_id(name: str) -> str:
    ids = backend_ids()
    for known in ids:
        if known.lower() == name.lower():
            return known
    raise InvalidOptions(
        f'unknown backend "{name}"; the backends are {", ".join(ids)}.{did_you_mean(name, ids)}'
    )


def _explain(fault: Mapping[str, Any]) -> str:
    name = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "extra_forbidden":
        return f'unknown option "{name}".{did_you_mean(name, Options.model_fields)}'
    return f'option "{name}" is {fault["input"]!r:.80}: {what_it_should_be(fault)}'
