"""The client's methods for the routes of tasks."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from engine.tasks import TASKS
from service.wire.task_schemas import reply_of

Image = bytes | PathLike[str]
"""A file's content, or its `Path`. A string is always a text."""


class TaskRoutes(ABC):
    """`fields` are the route's other fields, such as `truncate`, `layers` and `top_n`."""

    def embed(self, network: str | None, texts: str | Image | Sequence[str | Image], **fields: Any) -> Any:
        return self.run_task("embed", network, **_as_input(texts), **fields)

    def classify(
        self, network: str | None, texts: str | Image | Sequence[str | tuple[str, str] | Image], **fields: Any
    ) -> Any:
        return self.run_task("classify", network, **_as_input(texts), **fields)

    def rerank(self, network: str | None, query: str, documents: Sequence[str], **fields: Any) -> Any:
        return self.run_task("rerank", network, query=query, documents=documents, **fields)

    def entities(self, network: str | None, texts: str | Sequence[str], **fields: Any) -> Any:
        return self.run_task("entities", network, input=texts, **fields)

    def embed_sparse(self, network: str | None, texts: str | Sequence[str], **fields: Any) -> Any:
        return self.run_task("embed_sparse", network, input=texts, **fields)

    def embed_tokens(self, network: str | None, texts: str | Sequence[str], **fields: Any) -> Any:
        return self.run_task("embed_tokens", network, input=texts, **fields)

    def chat(self, network: str | None, messages: str | Sequence[Mapping[str, Any]], **fields: Any) -> Any:
        """A string is one message from the user. With `stream=True`, an iterator of OpenAI's chunks as dicts."""
        given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.run_task("chat", network, messages=given, **fields)

    def complete(self, network: str | None, prompt: str | Sequence[str], **fields: Any) -> Any:
        """With `stream=True`, as for `chat`."""
        return self.run_task("complete", network, prompt=prompt, **fields)

    def run_task(self, name: str, network: str | None, **fields: Any) -> Any:
        """Any task, by its name. The reply has the route's fields as attributes."""
        [task] = (task for task in TASKS if task.name == name)
        if fields.get("stream"):
            return self._events(task.routes[0], {"model": network, **fields})
        return self._ask(task.routes[0], {"model": network, **fields}, reply_of(task.reply))

    @abstractmethod
    def _ask(self, path: str, body: dict[str, Any], document: type[Any]) -> Any: ...

    @abstractmethod
    def _events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]: ...


def _as_input(given: Any) -> dict[str, Any]:
    items = [given] if isinstance(given, str | bytes | PathLike) else given
    if not (len(items) and all(isinstance(item, bytes | PathLike) for item in items)):
        return {"input": given}
    contents = (item if isinstance(item, bytes) else Path(item).read_bytes() for item in items)
    return {"input": [base64.b64encode(content).decode() for content in contents], "modality": "image"}
