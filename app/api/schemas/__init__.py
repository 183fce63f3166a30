"""The pydantic models of the API's requests, responses and events. Their class names are the OpenAPI schema names."""
