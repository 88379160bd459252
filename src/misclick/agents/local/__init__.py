"""Open-weight models in this process, through Transformers."""

from misclick.agents.local.backend import LocalBackend

__all__ = ["LocalBackend"]
