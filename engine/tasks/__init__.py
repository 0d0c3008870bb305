"""What a network can do with texts or images. The service's routes, access rules and forms follow from this list."""

from typing import Any

from engine.tasks.base import Task
from engine.tasks.classification import CLASSIFY
from engine.tasks.embedding import EMBED, EMBED_TOKENS
from engine.tasks.entities import ENTITIES
from engine.tasks.generation import CHAT, COMPLETE
from engine.tasks.reranking import RERANK
from engine.tasks.sparse import EMBED_SPARSE

TASKS: list[Task[Any]] = [RERANK, CLASSIFY, ENTITIES, EMBED_SPARSE, EMBED, EMBED_TOKENS, CHAT, COMPLETE]
"""The first that recognises a model extends it. A network lists those that suit it in this order."""
