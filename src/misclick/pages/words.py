"""Tokenization and the English word lists of lexical matching."""

import re
import unicodedata
from functools import lru_cache
from itertools import pairwise


def _parse_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


FUNCTION_WORDS = _parse_words(
    "a an the this that these those of for to in on at by with from into onto as and or then so is are be it its "
    "i me my we us our you your their his her will would should can could need needs want let lets now please "
    "going have has do does there here which who whose labeled labelled named called titled says saying "
    "belongs belonging corresponding associated"
)
CLICK_VERBS = _parse_words("click clicking press pressing tap hit push hover")
ACTION_VERBS = CLICK_VERBS | _parse_words(
    "select choose pick open go navigate visit use check uncheck tick untick toggle focus switch activate find "
    "enter type fill drag"
)
"""Verbs that say how to operate a control. They rarely say which."""
TYPING_VERBS = _parse_words("enter type fill input write")
PURPOSE_VERBS = _parse_words(
    "access add apply begin cancel change check close complete confirm continue create delete deliver dismiss "
    "display edit enter expand find finish get go log make move navigate open proceed remove return reveal save "
    "search see select send show sign start store submit update view"
)
POSITION_WORDS = _parse_words(
    "top bottom left right corner upper lower side sidebar toolbar page screen row card"
)
RELATION_WORDS = _parse_words(
    "not dont never except without instead other beside near above below under before after between than"
)
"""With one of these, the control that an instruction names may not be its target."""

_BUTTON_ROLES = _parse_words("button link clickable menuitem tab switch")
_FIELD_ROLES = _parse_words("textbox searchbox spinbutton combobox")
_TOGGLE_ROLES = _parse_words("checkbox switch radio menuitemcheckbox")
ROLE_NOUNS: dict[str, frozenset[str]] = {
    "button": _BUTTON_ROLES | {"radio"},
    "icon": _BUTTON_ROLES,
    "link": _BUTTON_ROLES,
    "tab": _BUTTON_ROLES,
    "menu": _BUTTON_ROLES | {"combobox", "menuitemcheckbox", "menuitemradio"},
    "dropdown": _BUTTON_ROLES | {"combobox"},
    "list": _BUTTON_ROLES | {"combobox", "option", "treeitem"},
    "checkbox": _TOGGLE_ROLES,
    "radio": _TOGGLE_ROLES,
    "box": _FIELD_ROLES | _TOGGLE_ROLES,
    "field": _FIELD_ROLES,
    "input": _FIELD_ROLES,
    "textbox": _FIELD_ROLES,
    "textarea": _FIELD_ROLES,
    "slider": _parse_words("slider clickable"),
}
"""The roles that each noun can mean. Links are often styled as buttons, and the reverse."""
WEAK_WORDS = (
    FUNCTION_WORDS
    | ACTION_VERBS
    | POSITION_WORDS
    | set(ROLE_NOUNS)
    | _parse_words("item option entry element control widget")
)
"""Words that count for little if they match, and for nothing if they do not."""

SYNONYM_GROUPS = tuple(
    map(
        _parse_words,
        (
            "add create new insert compose",
            "delete remove trash discard erase",
            "edit change modify update",
            "ok yes confirm accept agree",
            "cancel abort dismiss close",
            "save submit apply send store",
            "search find lookup",
            "settings preferences options configuration",
            "refresh reload",
            "run execute start",
            "all every everything",
            "view show see display",
        ),
    )
)
"""Words that user interfaces use for one action. The embeddings of single words rate many of them as unrelated."""

ICON_MEANINGS = {
    "bars": "menu", "bell": "notifications", "cog": "settings", "cogs": "settings", "gear": "settings",
    "ellipsis": "more", "ellipses": "more", "envelope": "mail", "eye": "view", "magnifier": "search",
    "minus": "collapse", "paperclip": "attach", "pen": "edit", "pencil": "edit", "plus": "add",
    "sync": "refresh", "times": "close", "trash": "delete", "x": "close", "xmark": "close",
    "left": "previous", "right": "next", "heart": "like",
}  # fmt: skip
"""The conventional meaning of an icon whose name describes its shape."""
SYMBOL_MEANINGS = {
    "×": "close", "✕": "close", "✖": "close", "x": "close", "+": "add", "-": "remove", "−": "remove",
    "«": "previous", "<": "previous", "»": "next", ">": "next", "☰": "menu", "⋮": "more", "…": "more",
}  # fmt: skip

_ACCENT = re.compile(r"[\u0300-\u036f]")
_CONTRACTION = re.compile(r"(?<=\w)['’](?:s|ll|m|d|ve|re)\b|(?<=n)['’](?=t\b)")
_WORD = re.compile(r"[^\W_]+")
_Y_PLURAL_SUFFIX = re.compile(r"(?<=[a-z]{2})ies$")
_PLURAL_SUFFIX = re.compile(r"(?<=[a-z]{2}[^s\d])s$")
_VERB_SUFFIX = re.compile(r"(?<=[a-z]{3})(?:ing|ed|e)$")


@lru_cache(maxsize=50_000)
def split_words(text: str) -> tuple[str, ...]:
    """Return the lowercase words of `text`, without accents, possessives and contractions."""
    text = _ACCENT.sub("", unicodedata.normalize("NFKD", text)).casefold()
    return tuple(_WORD.findall(_CONTRACTION.sub("", text)))


@lru_cache(maxsize=50_000)
def stem_word(word: str) -> str:
    """Return `word` without a plural or verb suffix."""
    return _VERB_SUFFIX.sub("", _PLURAL_SUFFIX.sub("", _Y_PLURAL_SUFFIX.sub("y", word)))


@lru_cache(maxsize=50_000)
def get_stems(text: str) -> frozenset[str]:
    """Return the stems of the words of `text` and of its joined bigrams, so that "log in" matches "login"."""
    words = split_words(text)
    return frozenset(map(stem_word, (*words, *map("".join, pairwise(words)))))


@lru_cache(maxsize=50_000)
def get_synonym_stems(word: str) -> frozenset[str]:
    """Return the stems of the words that share a group of `SYNONYM_GROUPS` with `word`."""
    groups = (frozenset(map(stem_word, group)) for group in SYNONYM_GROUPS)
    return frozenset[str]().union(*(group for group in groups if stem_word(word) in group))


def match_words(words: tuple[str, ...], stems: frozenset[str]) -> list[bool]:
    """Return whether each of `words`, alone or joined with a neighbor, is among `stems`."""
    matches = [stem_word(word) in stems for word in words]
    for index, pair in enumerate(pairwise(words)):
        if stem_word("".join(pair)) in stems:
            matches[index] = matches[index + 1] = True
    return matches
