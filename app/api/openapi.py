"""The parts of the OpenAPI document that FastAPI cannot derive from the routes' signatures."""

from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from app.api.schemas.events import EVENT_MODELS
from app.api.schemas.responses import ErrorResponse

REFERENCE_TEMPLATE = "#/components/schemas/{model}"

# An error body is JSON on every route. With the key `model`, FastAPI would list it under the route's media type.
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {
        "content": {"application/json": {"schema": {"$ref": REFERENCE_TEMPLATE.format(model=ErrorResponse.__name__)}}},
    }
}
# Client generators drop a response whose media type they do not know, unless it is also declared as generic bytes.
BINARY_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
}


def add_event_schemas(app: FastAPI) -> None:
    """Extend `app.openapi()` with a schema for each event kind, and reference them from the event stream."""
    generate_base_document = app.openapi

    def generate_document() -> dict[str, Any]:
        document = generate_base_document()
        stream_content = document["paths"]["/v1/events"]["get"]["responses"]["200"]["content"]["text/event-stream"]
        data_schema = stream_content["itemSchema"]["properties"]["data"]
        if "contentSchema" not in data_schema:  # FastAPI caches the document.
            references, definitions = models_json_schema(
                [(model, "serialization") for model in EVENT_MODELS], ref_template=REFERENCE_TEMPLATE
            )
            document["components"]["schemas"] |= definitions["$defs"]
            data_schema["contentMediaType"] = "application/json"
            data_schema["contentSchema"] = {"anyOf": list(references.values())}
        return document

    app.openapi = generate_document  # type: ignore[method-assign]  # FastAPI's documented extension point
