"""Splits an instruction into the clauses that can each name a control."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from misclick.pages.words import (
    ACTION_VERBS,
    CLICK_VERBS,
    PURPOSE_VERBS,
    ROLE_NOUNS,
    TYPING_VERBS,
    WEAK_WORDS,
    split_words,
)

QUOTED_PHRASE = re.compile(r'"[^"]+"|“[^”]+”|`[^`]+`|\*\*[^*]+\*\*|(?<!\w)[\'\u2018][^\'\u2018’]+[\'’](?!\w)')
MAX_INSTRUCTION_LENGTH = 2000
"""Of a longer text only the end is matched, where an agent states its next action."""
MAX_CLAUSES = 12
SECONDARY_CLAUSE_WEIGHT = 0.75

_SEPARATOR = re.compile(r"[.!?:](?=\s|$)|[,;\n]|\b(?:and|then|because|so that|in order to)\b", re.IGNORECASE)
# "to store the form" after "the Save button" is a purpose, whereas "to" after a verb introduces the target.
_PURPOSE = re.compile(rf"""(?:\b(?:{"|".join(ROLE_NOUNS)}|option|item)|["”'’`])\s+(to)\s""", re.IGNORECASE)
_PURPOSE_WITH_VERB = re.compile(
    rf"\b(?:{'|'.join(CLICK_VERBS)})\b[^.,;]+?\s(to)\s(?:{'|'.join(PURPOSE_VERBS)})\b", re.IGNORECASE
)
# In 'a "checkbox" widget', the quoted word is the kind of control, and not its label.
_QUOTED_ROLE = re.compile(
    rf"""["“'`](?:(?P<role>{"|".join(ROLE_NOUNS)})|text)["”'`] (?:widget|element|control)\b"""
)
# A capitalized word after a click verb is usually a label, as in "click on Billing".
_CAPITALIZED_LABEL = re.compile(rf"\b(?i:{'|'.join(CLICK_VERBS)})(?: on)?(?: the)? ([A-Z]\w+)")


@dataclass(frozen=True)
class Clause:
    """A part of an instruction.

    Attributes:
        words: Its words, without a quoted value that is to be typed.
        content_words: Those of `words` that say which control is meant.
        quotes: The words of each quoted phrase.
        label_word: The first word of an unquoted label, if the clause appears to have one.
        roles: The roles that its nouns, such as "checkbox", allow. Empty if it has no such noun.
        weight: 1 if it states an action, and less if it gives a purpose or an observation.
    """

    words: tuple[str, ...]
    content_words: frozenset[str]
    quotes: tuple[tuple[str, ...], ...]
    label_word: str | None
    roles: frozenset[str]
    weight: float


def parse_instruction(instruction: str, control_names: Iterable[str]) -> list[Clause]:
    """Return the clauses of `instruction`. It is not split inside quotes or inside one of `control_names`."""
    text = _QUOTED_ROLE.sub(lambda match: match["role"] or "textbox", instruction[-MAX_INSTRUCTION_LENGTH:])
    protected = [match.span() for match in QUOTED_PHRASE.finditer(text)]
    lowercase_text = text.lower()
    for name in control_names:
        start = lowercase_text.find(name.lower())
        if start >= 0 and (" to " in name or _SEPARATOR.search(name.rstrip(".:!?"))):
            protected.append((start, start + len(name)))
    separators = [(*match.span(), match[0].lower()) for match in _SEPARATOR.finditer(text)]
    separators += [
        (*match.span(1), "to")
        for pattern in (_PURPOSE, _PURPOSE_WITH_VERB)
        for match in pattern.finditer(text)
    ]
    if ACTION_VERBS.isdisjoint(split_words(text)):
        # "Restart and clear the outputs" describes one control by its effect.
        separators = [separator for separator in separators if separator[2] != "and"]
    parts: list[tuple[str, bool, bool]] = []
    position, previous_separator = 0, ""
    for start, end, separator in [*sorted(separators), (len(text), len(text), "")]:
        if start < position or any(first <= start < last for first, last in protected):
            continue
        if words := split_words(text[position:start]):
            # "Select A, B and C": the verb carries over to the items of a list.
            is_list_item = previous_separator in (",", "and") and bool(parts) and parts[-1][1]
            has_verb = words[0] in PURPOSE_VERBS or not ACTION_VERBS.isdisjoint(words)
            names_role = not ROLE_NOUNS.keys().isdisjoint(words)
            is_action = previous_separator != "to" and (is_list_item or has_verb or names_role)
            is_typing = parts[-1][2] if is_list_item and not has_verb else _is_typing(text[position:start])
            parts.append((text[position:start], is_action, is_typing))
        position, previous_separator = end, separator
    has_action = any(is_action for _, is_action, _ in parts)
    clauses = [
        _build_clause(part, SECONDARY_CLAUSE_WEIGHT if has_action and not is_action else 1.0, is_typing)
        for part, is_action, is_typing in parts[-MAX_CLAUSES:]
    ]
    # "Click the button to store the form": the purpose is all that describes the target.
    if not any(clause.content_words for clause in clauses if clause.weight == 1) and len(clauses) > 1:
        return [_build_clause(text, 1.0, _is_typing(text))]
    return clauses


def _is_typing(text: str) -> bool:
    words = split_words(QUOTED_PHRASE.sub(" ", text))
    return not TYPING_VERBS.isdisjoint(words[:4]) and CLICK_VERBS.isdisjoint(words)


def _build_clause(text: str, weight: float, is_typing: bool) -> Clause:
    unquoted = split_words(QUOTED_PHRASE.sub(" ", text))
    if is_typing:
        # A quoted phrase is the value to type, unless it follows "in the" or precedes "field".
        for match in reversed(list(QUOTED_PHRASE.finditer(text))):
            before, after = split_words(text[: match.start()])[-2:], split_words(text[match.end() :])[:1]
            if {"in", "into"}.isdisjoint(before) and ROLE_NOUNS.keys().isdisjoint(after):
                text = f"{text[: match.start()]} {text[match.end() :]}"
    quotes = tuple(filter(None, map(split_words, QUOTED_PHRASE.findall(text))))
    words = split_words(text)
    nouns = [word for word in unquoted if word in ROLE_NOUNS] or (["field"] if is_typing else [])
    label = _CAPITALIZED_LABEL.search(text)
    return Clause(
        words=words,
        content_words=frozenset(words).difference(WEAK_WORDS).union(*quotes),
        quotes=quotes,
        label_word=label[1] if label and label[1].lower() not in WEAK_WORDS else None,
        roles=frozenset[str]().union(*(ROLE_NOUNS[noun] for noun in nouns)),
        weight=weight,
    )
