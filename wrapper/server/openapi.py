"""Describing the bodies in /openapi.json. FastAPI cannot see them, since the routes read JSON and forms themselves."""

from typing import Any

from pydantic import BaseModel


def request_body(kind: type[BaseModel]) -> dict[str, Any]:
    """For a route's `openapi_extra`."""
    schema = kind.model_json_schema()
    content = {"schema": _inlined(schema, schema.pop("$defs", {}))}
    return {"requestBody": {"required": True, "content": {"application/json": content, "multipart/form-data": content}}}


def _inlined(part: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(part, list):
        return [_inlined(item, definitions) for item in part]
    if not isinstance(part, dict):
        return part
    if "$ref" in part:
        return definitions[part["$ref"].rpartition("/")[2]]
    return {key: _inlined(item, definitions) for key, item in part.items()}
