"""An upload's sample files, as the engine takes them. Only a build's own process reads them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import engine
from service.builds.numeric_samples import read_table
from service.builds.tables import read_unicode
from service.builds.text_samples import Reader, read_texts, read_texts_of_first_release
from service.errors import quoted
from service.storage.records import Blob, Manifest, sample_path, text_suffix
from service.wire.numpy_files import read_arrays

_NUMPY_STARTS = (b"\x93NUMPY", b"PK\x03\x04")  # In full, since a text may begin with "PK".


@dataclass
class Samples:
    folder: Path
    files: Manifest
    edition: int
    _labels: list[str] = field(default_factory=list)
    _has_task: bool = False

    def read(self, inputs: Sequence[engine.TensorInfo], task: engine.TaskInfo | None) -> list[Any]:
        found = [
            labelled
            for index, blob in enumerate(self.files.samples)
            for labelled in self._in_file(self.folder / sample_path(index), blob, inputs, task)
        ]
        self._labels, self._has_task = [label for label, _ in found], task is not None
        return [sample for _, sample in found]

    def naming_the_file(self, message: str) -> str:
        """The engine only counts its samples. Once it has made items of them, it counts those."""
        counted = re.match(r"sample (\d+)(?=:)" if self._has_task else r"sample (\d+)", message)
        if counted and int(counted[1]) < len(self._labels):
            return self._labels[int(counted[1])] + message[counted.end() :]
        return message

    def _in_file(
        self, path: Path, blob: Blob, inputs: Sequence[engine.TensorInfo], task: engine.TaskInfo | None
    ) -> Iterator[tuple[str, Any]]:
        label = f"the sample {quoted(blob.name)}"
        with path.open("rb") as file:
            is_numpy = file.peek().startswith(_NUMPY_STARTS)
            if task and task.modality == "image" and not is_numpy:
                yield label, file.read()
            elif is_numpy or not text_suffix(blob):
                yield label, read_arrays(file, label)
            elif task is None:
                yield from ((label, feed) for feed in read_table(read_unicode(path, label), label, inputs))
            else:
                is_current = self.edition > engine.FIRST_EDITION
                texts = (
                    read_texts(path, blob, Reader.of(task))
                    if is_current
                    else read_texts_of_first_release(path, blob)
                )
                yield from ((f"text {number} of {label}", text) for number, text in enumerate(texts, 1))
