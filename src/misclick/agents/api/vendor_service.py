"""The base class of the vendors' services: a model's capabilities and its reasoning setting."""

from collections.abc import Iterable
from typing import Any, ClassVar

from misclick.agents.api.capabilities import Capabilities, Reasoning
from misclick.agents.api.errors import ApiError
from misclick.agents.api.service import BatchService
from misclick.agents.backend import Request
from misclick.errors import InputError
from misclick.records.schema import Json

MAX_REASONING_TOKENS = {"none": 0, "low": 8192, "medium": 16_384, "high": 32_768, "xhigh": 49_152}
"""The tokens that each level adds to the output cap."""
_ESTIMATED_REASONING_TOKENS = {"none": 0, "low": 300, "medium": 1000, "high": 2000, "xhigh": 4000}
"""Assumed for cost estimates, not measured."""


class VendorService(BatchService):
    reasoning_parameters: ClassVar[frozenset[str]]
    """The request parameters that the `reasoning` option sets."""

    def __init__(
        self, model: str, *service_arguments: Any, capabilities: Capabilities, reasoning: Reasoning | None
    ) -> None:
        self.capabilities = capabilities
        self.reasoning = capabilities.resolve_reasoning(reasoning, model)
        self._is_reasoning_explicit = reasoning is not None
        super().__init__(model, *service_arguments)
        if self._is_reasoning_explicit and (names := self.reasoning_parameters.intersection(self.extra)):
            problem = f"reasoning={reasoning!r} conflicts with {min(names)!r} in extra"
            raise InputError(problem, "Set only one of them.")
        self.estimated_reasoning_tokens = (
            min(self.reasoning, _ESTIMATED_REASONING_TOKENS["medium"])
            if isinstance(self.reasoning, int)
            else _ESTIMATED_REASONING_TOKENS[self.reasoning]
        )

    def get_max_reasoning_tokens(self) -> int:
        """Return the output tokens to reserve for reasoning, which is 0 if the model does not reason."""
        return self.reasoning if isinstance(self.reasoning, int) else MAX_REASONING_TOKENS[self.reasoning]

    def accepts_temperature(self) -> bool:
        """Return whether the model applies `temperature` and `top_p` with this reasoning setting."""
        rule = self.capabilities.temperature
        return rule == "always" or (rule == "without_reasoning" and not self.get_max_reasoning_tokens())

    def get_max_tokens(self, request: Request) -> int:
        return super().get_max_tokens(request) + self.get_max_reasoning_tokens()

    def describe(self) -> Json:
        # The default is omitted, because runs and gates without the key were captured with it.
        is_default = self.reasoning == self.capabilities.default_reasoning
        return {**super().describe(), **({} if is_default else {"reasoning": self.reasoning})}

    def drop_unsupported_parameters(self, error: ApiError, sent_names: Iterable[str]) -> bool:
        """As in `Service`, except that an explicit `reasoning` is never dropped."""
        required = self.reasoning_parameters if self._is_reasoning_explicit else frozenset()
        return super().drop_unsupported_parameters(error, set(sent_names) - required)
