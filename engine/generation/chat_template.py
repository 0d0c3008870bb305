"""A model's chat template. It is a program that came with an upload, so a server runs it in a worker, within limits."""

import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn

from engine.control import RunControl
from engine.errors import Cancelled, InvalidInput, TooLarge
from engine.workers import Worker

_MOST_SECONDS, _MOST_BYTES = 5, 256 << 20
Messages = Sequence[Mapping[str, str]]
_Renderer = Callable[[tuple[Messages, datetime], RunControl | None], str]


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str], *, isolated: bool = False) -> None:
        """`tokens` are the special ones by role, such as `bos_token`."""
        self._make = partial(_renderer, source, dict(tokens))
        self._worker = Worker(self._make, imports=[__name__]) if isolated else None

    @cached_property
    def _here(self) -> _Renderer:
        return self._make()

    def render(self, messages: Messages, now: datetime | None = None) -> str:
        """Up to where the assistant's answer starts."""
        request = messages, now or datetime.now()
        if self._worker is None:
            return self._here(request, None)
        control = RunControl(_MOST_BYTES)
        timer = threading.Timer(_MOST_SECONDS, control.cancel)
        timer.start()
        try:
            return str(self._worker.call(request, control))
        except (Cancelled, TooLarge, MemoryError):
            raise InvalidInput(
                f"the model's chat template took over {_MOST_SECONDS} seconds or {_MOST_BYTES >> 20} MiB."
            ) from None
        finally:
            timer.cancel()


def _renderer(source: str, tokens: Mapping[str, str]) -> _Renderer:
    """With the settings and helpers that transformers gives a template."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    compiled: list[Any] = []

    def render(request: tuple[Messages, datetime], control: RunControl | None) -> str:
        messages, now = request
        given = {"messages": messages, "add_generation_prompt": True, "strftime_now": now.strftime}
        try:
            if not compiled:  # Here, since compiling runs its constant expressions.
                compiled.append(environment.from_string(_without_training_marks(source)))
            return str(compiled[0].render(**given, **tokens))
        except MemoryError:
            raise
        except Exception as error:
            raise InvalidInput(f"the model's chat template refused the messages: {error!s:.300}") from None

    return render


def _without_training_marks(source: str) -> str:
    """`{% generation %}` is transformers' own tag, and changes no text."""
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    return re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
