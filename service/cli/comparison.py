"""The server's comparison as `narrowcast compare --json` prints it."""

from typing import Any

from service.wire.schemas import Comparison


def json_document(comparison: Comparison) -> dict[str, Any]:
    """`precision` and `speedup` keep the meanings that scripts rely on: the label, and against float32."""
    winner, float32_ms = comparison.winner, comparison.candidates[0].latency_ms
    candidates = [
        candidate.model_dump()
        | {
            "precision": candidate.label,
            "weights": candidate.precision,
            "speedup": float32_ms / candidate.latency_ms if float32_ms and candidate.latency_ms else None,
            "speedup_over_baseline": candidate.speedup,
            "objection": candidate.reason,
        }
        for candidate in comparison.candidates
    ]
    return comparison.model_dump(mode="json", exclude={"winner"}) | {
        "published": f"{winner.name}:{winner.version}" if winner.name else None,
        "network_id": winner.network_id,
        "max_error": comparison.budget.max_error,
        "samples": winner.accuracy.samples,
        "candidates": candidates,
        "warnings": winner.warnings,
    }
