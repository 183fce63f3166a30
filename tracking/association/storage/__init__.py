"""The queries, writes and caches of association. The algorithms in the parent package run no SQL."""
