"""Labelled items from web pages, without labelling."""
