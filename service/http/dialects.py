"""The routes that run tasks, each with the kind of client that must be able to read its errors."""

from engine.tasks import TASKS

COHERE_EMBED = "/v2/embed"
_TEI = ("/", "/embed", "/embed_all", "/embed_sparse", "/predict", "/rerank", "/similarity", "/tokenize")

DIALECTS: dict[str, str] = {
    **dict.fromkeys(_TEI, "tei"),
    COHERE_EMBED: "cohere",
    **{route: task.dialect for task in TASKS for route in task.routes},
}
