"""Readers for re-identification data sets, and the record of which images a model was trained on."""
