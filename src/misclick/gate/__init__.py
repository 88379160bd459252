"""Executes or defers each click, at a certified miss rate."""
