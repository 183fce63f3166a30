"""The use cases of the service, between the HTTP routes and the gallery, and its background threads."""
