"""Measures how well each control of a page matches an instruction."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from misclick.pages.embeddings import TextEmbedder
from misclick.pages.instructions import Clause, parse_instruction
from misclick.pages.scanner import ScannedControl
from misclick.pages.words import (
    CLICK_VERBS,
    FUNCTION_WORDS,
    ICON_MEANINGS,
    PURPOSE_VERBS,
    RELATION_WORDS,
    ROLE_NOUNS,
    SYMBOL_MEANINGS,
    WEAK_WORDS,
    get_stems,
    get_synonym_stems,
    match_words,
    split_words,
    stem_word,
)
from misclick.records.page import PageControl
from misclick.utils.arrays import Floats

MAX_EMBEDDED_LABELS = 120
"""Bounds the time on a new page. Controls that share a word with the instruction are embedded first."""
MAX_EMBEDDED_WORDS = 24
MAX_QUERIES = 16
MAX_LABEL_WORDS = 10
WEAK_WORD_WEIGHT = 0.2
CONTEXT_WORD_CREDIT = 0.9
SYNONYM_CREDIT = 0.75
MIN_SYNONYM_COSINE = 0.45
SCORE_WEIGHTS = {
    "coverage": 0.4,
    "semantic": 0.3,
    "lexical": 0.2,
    "quote": 0.1,
    "role_match": 0.08,
    "context_deficit": -0.4,
}
_KEYBOARD_SHORTCUT = re.compile(
    r"(?<=.) \(?(?:(?:Ctrl|Alt|Shift|Cmd)\+\S+|[⌘⌥⇧⌃]\S*|F\d\d?|(?<=\()[A-Z])\)?$"
)
_QUERY_STOP_WORDS = (FUNCTION_WORDS - {"in", "on"}) | CLICK_VERBS | set(ROLE_NOUNS)


class _NameIndex(NamedTuple):
    """What matching needs of a page's interactive controls for any instruction. It must not be modified."""

    groups: dict[tuple[str, str], list[int]]
    """The indices of the controls, by role and name."""
    labels: set[str]
    words_by_role: dict[str, set[str]]
    row_action_words: set[str]
    """Words such as "delete", which are part of every row's text but say nothing about its other controls."""


@lru_cache(maxsize=8)
def _build_name_index(controls: tuple[tuple[int, str, str], ...]) -> _NameIndex:
    """Index `controls`, each an index, a role and a name. They are the cache key, so no entry can be stale."""
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, role, name in controls:
        groups[role, name].append(index)
    name_index = _NameIndex(groups, set(), defaultdict(set), set())
    for (role, name), group in groups.items():
        words = split_words(name)
        name_index.labels.update(_build_labels((name,), ""))
        name_index.words_by_role[role].update(words)
        if len(words) < 3 and len(group) > (1 if name.lower() in PURPOSE_VERBS else 2):
            name_index.row_action_words.update(words)
    return name_index


class ControlMatcher:
    """Matches one instruction with the elements of one scan.

    Args:
        controls: The elements of the scan.
        instruction: What the agent means to click.
        embedder: None for lexical matching only.
    """

    def __init__(
        self, controls: list[ScannedControl], instruction: str, embedder: TextEmbedder | None
    ) -> None:
        self._controls, self._embedder = controls, embedder
        self._instruction_words = split_words(instruction)
        self._interactive = [index for index, control in enumerate(controls) if control.is_interactive]
        self._index = _build_name_index(
            tuple((index, controls[index].role, controls[index].name) for index in self._interactive)
        )
        self.clauses = parse_instruction(instruction, self._index.labels)
        self._content_words = frozenset[str]().union(*(clause.content_words for clause in self.clauses))
        if any(clause.weight == 1 and (clause.quotes or clause.label_word) for clause in self.clauses):
            # The action gives the label, so its purpose and any observation can only identify the row.
            self.clauses = [clause for clause in self.clauses if clause.weight == 1]
        self._context_words: dict[str, frozenset[str]] = {}
        self._best_context_counts: dict[tuple[str, str], int] = {}
        self._vectors: dict[str, Floats] = {}
        self._query_count = 0
        self._measures: dict[object, dict[str, float]] = {}

    def rank_controls(self, count: int) -> list[int]:
        """Return the indices of the `count` best-matching interactive controls for each step."""
        stems = frozenset(map(stem_word, self._content_words))

        def count_shared_words(index: int) -> int:
            control = self._controls[index]
            name_count = len(stems & _get_label_stems(control.names, control.icon))
            return 2 * name_count + len(self._get_context_words(control))

        shortlist: list[int] = []
        labels: dict[str, None] = {}
        for index in sorted(self._interactive, key=count_shared_words, reverse=True):
            if len(labels) >= MAX_EMBEDDED_LABELS:
                break
            labels.update(dict.fromkeys(_get_embedded_labels(self._controls[index])))
            shortlist.append(index)
        self._embed_texts([*labels, *sorted(self._content_words)[:MAX_EMBEDDED_WORDS]])
        by_step: dict[float, list[int]] = defaultdict(list)
        for index in sorted(shortlist, key=lambda index: -self._get_measures(index)["score"]):
            by_step[self._get_measures(index)["step"]].append(index)
        return [index for indices in by_step.values() for index in indices[:count]]

    def describe_control(self, index: int) -> PageControl:
        """Return the element at `index` with its measures, and with its first box in CSS pixels."""
        control = self._controls[index]
        is_ambiguous = len(self._get_group(control)) > 1
        measures = {name: round(value, 3) for name, value in self._get_measures(index).items()}
        return PageControl(
            role=control.role,
            name=control.name[:80],
            context=control.context[:80] if is_ambiguous else "",
            box=control.boxes[0],
            disabled=control.disabled,
            step=int(measures.pop("step", 0)),
            **measures,
        )

    def find_exact_match(self) -> int | None:
        """Return the index of the only control that the instruction names word for word, if there is one.

        The instruction must state one action, contain the control's whole name, and contain no other content
        word outside the control's row. No other control's name may contain all of the matched words.
        """
        actions = [clause for clause in self.clauses if clause.weight == 1]
        if len(actions) != 1 or not RELATION_WORDS.isdisjoint(actions[0].words):
            return None
        clause = actions[0]
        exact, partial = [], []
        for index in self._interactive:
            control = self._controls[index]
            name_words = clause.content_words - self._get_context_words(control)
            if not name_words.issubset(split_words(" ".join(control.names))):
                continue
            if clause.roles and control.role not in clause.roles:
                continue
            if any(_is_named_by(clause, split_words(name)) for name in _build_labels(control.names, "")):
                exact.append(index)
            elif clause.content_words.issubset(split_words(" ".join(control.names))) and not clause.quotes:
                partial.append(index)
        is_unique = len(exact) == 1 and not partial
        return exact[0] if is_unique and not self._controls[exact[0]].disabled else None

    def _get_group(self, control: ScannedControl) -> Sequence[int]:
        """Return the indices of the interactive controls with the role and name of `control`."""
        return self._index.groups.get((control.role, control.name), ())

    def _get_best_context_count(self, control: ScannedControl) -> int:
        """Return the most words of the instruction that are in the context of any control of the group."""
        if (key := (control.role, control.name)) not in self._best_context_counts:
            counts = (
                len(self._get_context_words(self._controls[index])) for index in self._get_group(control)
            )
            self._best_context_counts[key] = max(counts, default=0)
        return self._best_context_counts[key]

    def _repeats_instruction(self, text: str) -> bool:
        """Return whether `text` repeats the instruction, as a page that displays its task or a chat does."""
        return len(self._instruction_words) > 3 and " ".join(self._instruction_words[:20]) in " ".join(
            split_words(text)
        )

    def _get_context_words(self, control: ScannedControl) -> frozenset[str]:
        """Return the instruction's content words that occur in the context of `control`."""
        if control.context not in self._context_words:
            stems = frozenset() if self._repeats_instruction(control.context) else get_stems(control.context)
            self._context_words[control.context] = frozenset(
                word
                for word in self._content_words - self._index.row_action_words
                if stem_word(word) in stems
            )
        return self._context_words[control.context]

    def _get_measures(self, index: int) -> dict[str, float]:
        control = self._controls[index]
        if not control.is_interactive and self._repeats_instruction(control.name):
            return {"score": 0.0}
        context_words = self._get_context_words(control)
        key = (control.role, control.names, control.icon, context_words)
        if key not in self._measures:
            best_count = self._get_best_context_count(control)
            deficit = max(0.0, 1 - len(context_words) / best_count) if best_count else 0.0
            candidates, action_count = [], 0
            for clause in self.clauses:
                action_count += clause.weight == 1
                measures = {
                    **self._measure_clause(clause, control, context_words),
                    "context_deficit": deficit,
                }
                measures["coverage"] *= 1 - deficit
                score = sum(SCORE_WEIGHTS[name] * value for name, value in measures.items())
                score = min(score, score * clause.weight)
                candidates.append({**measures, "score": score, "step": max(action_count - 1, 0)})
            self._measures[key] = max(candidates, key=lambda measures: measures["score"])
        return self._measures[key]

    def _measure_clause(
        self, clause: Clause, control: ScannedControl, context_words: frozenset[str]
    ) -> dict[str, float]:
        labels = _get_labels(control)
        name_stems = _get_label_stems(control.names, control.icon)
        in_name = dict(zip(clause.words, match_words(clause.words, name_stems), strict=True))
        if not any(in_name[word] for word in clause.content_words) and len(self._get_group(control)) < 2:
            # The names of the other options in a list are in its text, but do not describe this option.
            context_words -= self._index.words_by_role.get(control.role, set())
        context_only = {word for word in context_words if not in_name.get(word)}
        label_vectors = self._embed_texts(_get_embedded_labels(control))

        matched_weight = total_weight = 0.0
        for word, is_in_name in in_name.items():
            if word in clause.content_words:
                credit = 1.0 if is_in_name else CONTEXT_WORD_CREDIT if word in context_only else 0.0
                if not credit and label_vectors and word in self._vectors:
                    # Unrelated words have a cosine near 0.25, and synonyms one above 0.6.
                    credit = min(
                        max((_get_max_cosine(label_vectors, self._vectors[word]) - 0.25) / 0.5, 0.0), 0.9
                    )
                if not name_stems.isdisjoint(get_synonym_stems(word)):
                    credit = max(credit, SYNONYM_CREDIT)
                matched_weight, total_weight = matched_weight + credit, total_weight + 1
            elif is_in_name and word not in FUNCTION_WORDS:
                matched_weight, total_weight = (
                    matched_weight + WEAK_WORD_WEIGHT,
                    total_weight + WEAK_WORD_WEIGHT,
                )

        # The words that identify the row would only dilute the comparison with the name.
        query = _build_query(clause, context_only)
        if query not in self._vectors:
            self._query_count += 1
            query = query if self._query_count <= MAX_QUERIES else _build_query(clause, set())
        query_vectors = self._embed_texts([query]) if label_vectors else []
        semantic = _get_max_cosine(label_vectors, query_vectors[0]) if query_vectors else 0.0
        clause_stems = get_stems(" ".join(clause.words))
        return {
            "coverage": matched_weight / total_weight if total_weight else 0.0,
            "semantic": semantic,
            "lexical": max((_get_matched_fraction(label, clause_stems) for label in labels), default=0.0),
            "quote": _measure_quote(clause, labels, context_words, semantic),
            "role_match": _measure_role_match(clause, control.role),
        }

    def _embed_texts(self, texts: Iterable[str]) -> list[Floats]:
        if self._embedder is None:
            return []
        texts = list(texts)
        if missing := [text for text in texts if text not in self._vectors]:
            self._vectors.update(zip(missing, self._embedder.embed_texts(missing), strict=True))
        return [self._vectors[text] for text in texts]


def _get_labels(control: ScannedControl) -> tuple[str, ...]:
    return _build_labels(control.names, control.icon)


@lru_cache(maxsize=20_000)
def _build_labels(names: tuple[str, ...], icon: str) -> tuple[str, ...]:
    """Return the names, then the meaning of a symbol or an icon, then the icon's name."""
    labels = [_KEYBOARD_SHORTCUT.sub("", name) for name in names if split_words(name)]
    labels += [SYMBOL_MEANINGS[name] for name in names if name in SYMBOL_MEANINGS]
    # Beside a name, an arrow only says that a menu expands.
    if not any(map(str.isalpha, "".join(names))) or {"left", "right"}.isdisjoint(icon.split()):
        labels += [*(ICON_MEANINGS[word] for word in icon.split() if word in ICON_MEANINGS), icon]
    return tuple(filter(None, labels))


@lru_cache(maxsize=20_000)
def _get_label_stems(names: tuple[str, ...], icon: str) -> frozenset[str]:
    return get_stems(" ".join(_build_labels(names, icon)))


def _get_embedded_labels(control: ScannedControl) -> list[str]:
    """Return the labels that are worth a model call: an icon only if there is no name with a letter."""
    names = _build_labels(control.names, "")
    labels = [name for name in names if any(map(str.isalpha, name)) and len(name) > 1] or _get_labels(control)
    return [" ".join(split_words(label)[:MAX_LABEL_WORDS]) for label in labels[:2]]


def _build_query(clause: Clause, excluded_words: set[str]) -> str:
    words = [word for word in clause.words if word in clause.content_words or word not in _QUERY_STOP_WORDS]
    remaining = [
        word
        for word in words
        if word not in excluded_words and (not excluded_words or word not in ("in", "on", "row"))
    ]
    return " ".join(remaining or words or clause.words).removeprefix("on ")


def _get_max_cosine(vectors: list[Floats], other: Floats) -> float:
    return min(1.0, max(float(np.dot(vector, other)) for vector in vectors))


def _get_matched_fraction(label: str, stems: frozenset[str]) -> float:
    words = split_words(label)
    # A number in a name is often a badge, such as the count of unread messages.
    weights = [WEAK_WORD_WEIGHT if word in WEAK_WORDS or word.isdigit() else 1.0 for word in words]
    matched = sum(
        weight for weight, is_match in zip(weights, match_words(words, stems), strict=True) if is_match
    )
    return matched / sum(weights) if words else 0.0


def _measure_quote(
    clause: Clause, labels: tuple[str, ...], context_words: frozenset[str], semantic: float
) -> float:
    if any(split_words(label) in clause.quotes for label in labels):
        return 1.0
    if any(
        SYMBOL_MEANINGS.get(" ".join(quote)) == label.lower() for quote in clause.quotes for label in labels
    ):
        return 1.0
    stems = get_stems(" ".join(labels)) | frozenset(map(stem_word, context_words))
    if not clause.quotes:
        is_missing = clause.label_word and not any(match_words(split_words(clause.label_word), stems))
        return -0.5 if is_missing and semantic < MIN_SYNONYM_COSINE else 0.0
    return 0.0 if any(all(match_words(quote, stems)) for quote in clause.quotes) else -1.0


def _measure_role_match(clause: Clause, role: str) -> float:
    if not clause.roles:
        return 0.0
    # Text and unspecified clickable elements can be any widget.
    return 1.0 if role in clause.roles else 0.0 if role in ("text", "clickable") else -1.0


def _is_named_by(clause: Clause, name_words: tuple[str, ...]) -> bool:
    """Return whether `name_words` is a quoted phrase of `clause` or, failing that, occurs in it in order."""
    if name_words in clause.quotes:
        return True
    if clause.content_words.isdisjoint(name_words) or any(
        set(name_words) < set(quote) for quote in clause.quotes
    ):
        return False
    return f" {' '.join(name_words)} " in f" {' '.join(clause.words)} "
