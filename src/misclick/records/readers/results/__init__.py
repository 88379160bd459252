"""Reads the result files of other evaluation harnesses."""
