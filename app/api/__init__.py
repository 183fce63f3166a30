"""The REST API: the FastAPI application, its middleware, its routes and its HTTP server."""
