"""One turn of an agent: each pointer action goes through the guard, and a withheld one is retried."""

import asyncio
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from functools import cache, cached_property

import httpx2
import pybase64

from misclick.agents.profiles import Profile, profile
from misclick.agents.profiles.actions import find_actions as find_named_actions
from misclick.agents.screenshots import IMAGE_READ_ERRORS, Screenshot
from misclick.errors import InputError
from misclick.guard.guard import Guard
from misclick.guard.recent import RecentDecision
from misclick.records.schema import Json
from misclick.server.proxy.evidence import EVIDENCE_CONTEXT, EvidenceContext
from misclick.server.proxy.response_actions import ResponseAction, find_response_actions
from misclick.server.proxy.upstream import ModelClient, add_usage

_MAX_ACTIONS = 32
_UNKNOWN_PROFILE = Profile(name="unknown", frame="pixels")
_INTENT_QUESTION = (
    "Your next action is {action}. It has not been performed yet. In one sentence, name the element that you "
    "mean by it. Give no coordinates, and call no tool."
)
_NO_SCREENSHOT = "The request has no readable inline screenshot to check it against. Take a screenshot first."
_DECODING_POOL = ThreadPoolExecutor(os.cpu_count(), "decode")
_load_family_profile = cache(profile)

logger = logging.getLogger(__name__)


class GuardedTurn:
    """Guards the response to one request.

    A retry is the client's request with the feedback appended. It never includes the withheld call, so the
    retry's response continues the client's own conversation, and no safety check is acknowledged on its behalf.
    """

    def __init__(
        self,
        guard: Guard,
        client: ModelClient,
        request: Json,
        model_profile: Profile | None,
        max_retries: int,
    ) -> None:
        self.protocol, self.request = client.protocol, request
        self._guard, self._client, self._max_retries = guard, client, max_retries
        self._text_profile = self.protocol.get_text_profile(request, model_profile)
        self._evidence_profile = model_profile or self._text_profile
        self._latest_entry: RecentDecision | None = None
        self._unattributed_call_count = 0

    @property
    def has_image(self) -> bool:
        """Whether the request has an image, inline or by reference."""
        return self._encoded_screenshot is not None

    def start_decoding(self) -> None:
        """Decode the screenshot in a thread while the model answers, so that its crop is ready sooner."""

        def decode_pixels(screenshot: Screenshot) -> None:
            # The guard reports a corrupt file, if the turn has an action.
            with suppress(*IMAGE_READ_ERRORS):
                screenshot.load_image()

        if self._screenshot:
            asyncio.get_running_loop().run_in_executor(_DECODING_POOL, decode_pixels, self._screenshot)

    def find_actions(self, parts: list[Json]) -> Iterator[ResponseAction]:
        """Yield the pointer actions in `parts`."""
        screenshot_size = self._screenshot.size if self._screenshot else (1_000, 1_000)
        # Without an image, text such as "[3, 4]" or a code example is an ordinary answer.
        reads_text = self.has_image or self.protocol.is_structured(self.request)
        text_profile = self._text_profile or self.protocol.get_text_profile({}, _UNKNOWN_PROFILE)
        actions = find_response_actions(
            self.protocol, parts, screenshot_size, text_profile, reads_text=reads_text
        )
        # Without a profile, only text that names a click is known to be one.
        return (
            action
            for action in actions
            if action.payload or self._text_profile or find_named_actions(parts[action.part_index]["text"])
        )

    async def guard_response(self, response: Json) -> Json | None:
        """Return the response to deliver in place of `response`, or None if that needs no change."""
        attempts, reasons, is_changed = [response], [], False
        while True:
            delivered = deepcopy(attempts[-1])
            parts = self.protocol.get_parts(delivered)
            withheld, is_moved = await self._check_actions(parts)
            is_changed |= is_moved or bool(withheld)
            if withheld is None:
                break
            action, reason = withheld
            reasons.append(reason)
            can_retry = len(attempts) <= self._max_retries and not (
                action.has_earlier_action(self.protocol, parts)
                or self.protocol.has_safety_check(parts[action.part_index])
            )
            if can_retry and (retry := await self._request_retry(reasons)):
                attempts.append(retry)
                continue
            parts = action.truncate_parts(self.protocol, parts, reason)
            break
        if not (is_changed or self._client.usages):
            return None
        self.protocol.set_parts(delivered, parts)
        if reasons:
            self.protocol.record_delivery(self.request, attempts, delivered)
        usage = response.get(self.protocol.usage_key) or {}
        for extra_usage in self._client.usages:
            usage = add_usage(usage, extra_usage)
        if self.protocol.usage_key in response:
            delivered[self.protocol.usage_key] = usage
        else:
            delivered.pop(self.protocol.usage_key, None)
        return delivered

    async def observe_response(self, response: Json) -> None:
        """Pass the response's actions to a guard in shadow mode."""
        await self._check_actions(self.protocol.get_parts(response))

    @cached_property
    def _encoded_screenshot(self) -> str | None:
        return self.protocol.find_screenshot(self.request)

    @cached_property
    def _screenshot(self) -> Screenshot | None:
        """The request's latest screenshot. A URL or file id is never opened."""
        encoded = (self._encoded_screenshot or "").rpartition(",")[2]
        with suppress(*IMAGE_READ_ERRORS):
            # Gemini's SDK uses the URL-safe alphabet.
            return Screenshot.from_source(pybase64.b64decode(encoded.replace("-", "+").replace("_", "/")))
        return None

    async def _check_actions(self, parts: list[Json]) -> tuple[tuple[ResponseAction, str] | None, bool]:
        """Correct the actions in place. Return the first withheld one with its reason, and whether any moved."""
        actions, is_moved = list(self.find_actions(parts)), False
        action_count = sum(one.action.endpoint != "end" for one in actions)
        for index, action in enumerate(actions):
            description = _describe_action(action)
            problem = self._get_uncheckable_reason(action, index)
            if problem or self._screenshot is None:
                logger.warning("A pointer action could not be checked. %s", problem)
                return (action, f"misclick withheld the {description}. {problem}"), is_moved
            intent = await self._resolve_intent(action, parts, is_only_action=action_count == 1)
            model_profile = self._evidence_profile or _load_family_profile(self.protocol.profile_family)
            EVIDENCE_CONTEXT.set(
                EvidenceContext(self._client, self.request, model_profile, asyncio.get_running_loop())
            )
            try:
                pending = await self._guard.start_check_async(self._screenshot, intent, action.action.point)
            except InputError as error:
                return (action, f"misclick withheld the {description}: {error}"), is_moved
            decision = pending.record_decision()
            self._latest_entry = pending.recent_entry
            self._attribute_calls()
            logger.debug("%s: %s (%s)", description, decision.action, decision.cause)
            if not decision.execute or decision.click is None:
                feedback = decision.feedback or decision.reason
                return (
                    action,
                    f"misclick withheld the {description}, so it was not performed. {feedback}",
                ), is_moved
            if decision.moved:
                action.move_to(decision.click)
                is_moved = True
        return None, is_moved

    def _get_uncheckable_reason(self, action: ResponseAction, index: int) -> str | None:
        if action.payload is None and self._text_profile is None:
            return "The model's coordinate frame is not known. Give the proxy its profile."
        if index == _MAX_ACTIONS:
            return f"A turn may have {_MAX_ACTIONS} points."
        return None if self._screenshot else _NO_SCREENSHOT

    async def _resolve_intent(
        self, action: ResponseAction, parts: list[Json], *, is_only_action: bool
    ) -> str:
        """Return what the agent means to point at: as it stated, as it answers, or else the user's text."""
        texts = [self.protocol.get_text(part) for part in parts[: action.part_index]]
        # Streamed text may be several parts, and reasoning precedes it.
        stated = action.action.intent or "".join(texts[-8:]).strip()
        is_text_action = action.payload is None
        if is_text_action or (stated and is_only_action):
            intent = stated
        else:
            question = _INTENT_QUESTION.format(action=f"a {_describe_action(action)}")
            intent = ""
            self._unattributed_call_count += 1
            with suppress(httpx2.HTTPError):
                request = self.protocol.append_user_text(self.request, question, allow_tools=False)
                answer = self.protocol.get_parts(await self._client.request_completion(request))
                intent = next(filter(None, map(self.protocol.get_text, reversed(answer))), "").strip()
        fallback = stated or self.protocol.find_user_text(self.request) or "the target of the next action"
        return action.action.qualify_intent(intent or fallback)

    async def _request_retry(self, reasons: list[str]) -> Json | None:
        feedback = "\n".join([*reasons, "Look at the screenshot again, and choose your next action."])
        self._unattributed_call_count += 1
        self._attribute_calls()
        try:
            request = self.protocol.append_user_text(self.request, feedback, allow_tools=True)
            return await self._client.request_completion(request)
        except httpx2.HTTPError as error:
            logger.warning("The retry after a withheld action failed: %s", type(error).__name__)
            return None

    def _attribute_calls(self) -> None:
        """Add the intent and retry calls so far to the turn's latest decision, for the live page."""
        if self._latest_entry:
            self._latest_entry.caller_call_count += self._unattributed_call_count
            self._unattributed_call_count = 0


def _describe_action(action: ResponseAction) -> str:
    x, y = action.action.point
    return f"{action.action.name} at pixel ({x:.0f}, {y:.0f})"
