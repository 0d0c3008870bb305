"""Searches sentences by meaning, with MiniLM lowered to bf16 on a running server.

python examples/similarity.py "I was billed twice"
"""

import argparse
import os
import sys

import numpy as np

from service.client import Client, ClientError, UnusableFolder

MODEL = "hf://Xenova/all-MiniLM-L6-v2"
NAME = "minilm"
SENTENCES = [
    "Duplicate payments are refunded within five working days.",
    "You can reset your password from the sign-in page.",
    "Parcels usually arrive two days after they leave the warehouse.",
    "Unworn shoes may be sent back for thirty days.",
    "The battery lasts about ten hours between charges.",
    "Our help desk answers the phone from nine to five.",
    "Closing your account erases all of your personal data.",
    "Students get fifteen percent off every order.",
]


def search(client: Client, query: str) -> None:
    network = client.optimize(MODEL, {"reduce_fp32_to_bf16": True}, name=NAME)
    before, after = network.summary.weight_bytes_before, network.summary.weight_bytes_after
    print(
        f"weights {before / 1e6:.0f} MB -> {after / 1e6:.0f} MB, error {network.accuracy.relative_error:.2g}"
    )

    wanted, *corpus = (item.embedding for item in client.embed(NAME, [query, *SENTENCES]).data)
    scores = np.array(corpus) @ np.array(wanted)  # Of unit vectors, so these are cosines.
    for index in np.argsort(-scores)[:3]:
        print(f"{scores[index]:.2f}  {SENTENCES[index]}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Search sentences by meaning.")
    parser.add_argument("query", nargs="?", default="I was billed twice")
    parser.add_argument("--url", default=os.environ.get("NARROWCAST_URL", "http://127.0.0.1:8000"))
    arguments = parser.parse_args()
    try:
        with Client(arguments.url, os.environ.get("NARROWCAST_KEY")) as client:
            search(client, arguments.query)
    except (ClientError, UnusableFolder) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
