"""The command line. Each command imports its dependencies lazily, so that `--help` and the REST calls start quickly."""
