"""The application layer: settings, the REST API, the services and the command line."""
