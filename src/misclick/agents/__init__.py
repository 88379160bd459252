"""Profiles say how to talk to a model; backends say how to reach it."""
