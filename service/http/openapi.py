"""The parts of the schema that FastAPI cannot see, since routes read their own bodies."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from service.http.access import Role, role_needed
from service.http.replies import JSON

_BODY_MODELS: list[type[BaseModel]] = []
_REFERENCE = "#/components/schemas/{model}"


def schema_of(model: type[BaseModel]) -> dict[str, str]:
    _BODY_MODELS.append(model)
    return {"$ref": _REFERENCE.format(model=model.__name__)}


def json_body(
    model: type[BaseModel], examples: Mapping[str, object], required: bool = True
) -> dict[str, Any]:
    content = {
        "schema": schema_of(model),
        "examples": {name: {"value": body} for name, body in examples.items()},
    }
    return {"requestBody": {"required": required, "content": {JSON: content}}}


def with_example(description: str, model: type[BaseModel], example: dict[str, Any]) -> dict[str, Any]:
    return {"model": model, "description": description, "content": {JSON: {"example": example}}}


def build_schema(app: FastAPI) -> dict[str, Any]:
    schema = get_openapi(title=app.title, version=app.version, description=app.description, routes=app.routes)
    schema["servers"] = [{"url": "."}]  # Wherever the schema was found, be it under a proxy's path prefix.
    components = schema["components"]
    bodies = models_json_schema([(model, "validation") for model in _BODY_MODELS], ref_template=_REFERENCE)[1]
    unused = ("HTTPValidationError", "ValidationError")
    models = bodies["$defs"] | components["schemas"]
    components["schemas"] = {name: models[name] for name in sorted(models) if name not in unused}
    components["securitySchemes"] = {
        "key": {"type": "http", "scheme": "bearer", "description": "Needed only if the server has keys."}
    }
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            # FastAPI promises its own error shape for bad parameters; this service never sends it.
            if operation["responses"].get("422", {}).get("description") == "Validation Error":
                del operation["responses"]["422"]
            operation["responses"] = dict(sorted(operation["responses"].items()))
            _fill_in_path_parameters(operation, is_destructive=method == "delete")
            if role_needed(method.upper(), path) > Role.ANYONE:
                operation["security"] = [{"key": []}, {}]
    return schema


def _fill_in_path_parameters(operation: dict[str, Any], is_destructive: bool) -> None:
    """The API explorer reads a parameter's own example, and not its schema's. What to delete must be typed."""
    for parameter in operation.get("parameters", ()):
        if (
            parameter["in"] == "path"
            and (examples := parameter["schema"].pop("examples", None))
            and not is_destructive
        ):
            parameter["example"] = examples[0]
