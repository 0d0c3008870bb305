"""Lays an entry's files out in a folder as an upload of them would, and prints their manifest."""

import shutil
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from service.builds.uploads import BlobWriter, data_writer, text_writer
from service.cli import files
from service.cli.connection import BadUsage
from service.client.folders import is_folder
from service.client.repositories import UnusableFolder
from service.client.uploads import file_parts, sample_files
from service.startup.entries import Entry
from service.storage.records import MODEL_PATH, Blob, Manifest, sample_path


def stage(entry: Entry, folder: Path) -> Manifest:
    samples = [files.read_sample(path) for given in entry.samples for path in sample_files(given)]
    data = {} if is_folder(entry.source) else files.external_data(Path(entry.source), ())
    blobs: dict[str, list[Blob]] = defaultdict(list)
    with ExitStack() as opened:
        is_sparse = entry.options.get("pooling") == "splade"
        for part, (name, content) in file_parts(
            entry.source, entry.file, data, samples, opened, is_sparse=is_sparse
        ):
            if part in ("data", "text"):
                writer = (data_writer if part == "data" else text_writer)(folder, name)
            else:
                writer = BlobWriter(
                    folder / (MODEL_PATH if part == "model" else sample_path(len(blobs[part]))), name
                )
            if isinstance(content, bytes):
                writer.write(content)
            else:
                shutil.copyfileobj(content, writer)
            blobs[part].append(writer.close())
    return Manifest(model=blobs["model"][0], data=blobs["data"], samples=blobs["samples"], text=blobs["text"])


if __name__ == "__main__":
    try:
        print(f"\n{stage(Entry.model_validate_json(sys.argv[2]), Path(sys.argv[1])).model_dump_json()}")
    except (UnusableFolder, BadUsage, OSError) as error:
        sys.exit(f"\n{error}")
