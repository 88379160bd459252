"""Converts a stream of records to columns, without retaining the records."""

import sys
from array import array
from math import nan
from typing import Any

import numpy as np

from misclick.errors import InputError
from misclick.records.columns import HiddenStates, ReviewColumns, TargetColumns
from misclick.records.field_names import normalize_name
from misclick.records.response_builder import (
    NO_BOX,
    NO_POINT,
    ResponseBuilder,
    get_empty_responses,
    scatter_values,
)
from misclick.records.schema import MAX_REVIEWERS, RESPONSE_LISTS, Record

_NO_STATES = np.empty((0, 0), np.float32)


class ColumnBuilder:
    """Call `add` for each record, then `build_columns` once."""

    def __init__(self) -> None:
        self._item_count = 0
        self._objects: list[Any] = []
        self._numbers = array("d")
        self._tags: dict[str, dict[int, str]] = {}
        self._scores: dict[str, tuple[array[int], array[float]]] = {}
        self._sources = {"greedy": ResponseBuilder()}
        self._reviewers: dict[str, tuple[ResponseBuilder, ResponseBuilder]] = {}
        self._hidden = array("f")
        self._hidden_items: list[int] = []

    def add(self, record: Record) -> None:
        item, target = self._item_count, record.target
        self._item_count += 1
        self._objects += (
            str(record.id),
            record.screen_name,
            record.instruction,
            record.image,
            target and target.polygon,
            record.attention,
            record.page,
        )
        optional = (record.correct, record.p_true, record.confidence_1s, record.confidence_2s)
        self._numbers.fromlist(
            [
                *(record.size or NO_POINT),
                *(target.bounds if target else NO_BOX),
                bool(target and target.absent),
                *[nan if value is None else value for value in optional],
            ]
        )
        for name, value in record.tags.items():
            if value := normalize_name(value):
                self._tags.setdefault(name, {})[item] = sys.intern(value)
        for name, score in record.scores.items():
            if name not in self._scores:
                self._scores[name] = array("q"), array("d")
            items, values = self._scores[name]
            items.append(item)
            values.append(nan if score is None else score)
        if record.greedy:
            self._sources["greedy"].add(item, (record.greedy,))
        for name in RESPONSE_LISTS:
            if responses := getattr(record, name):
                if name not in self._sources:
                    self._sources[name] = ResponseBuilder()
                self._sources[name].add(item, responses)
        for name, review in record.reviewers.items():
            greedy, zooms = self._get_reviewer_sources(normalize_name(name))
            greedy.add(item, (review.greedy,) if review.greedy else ())
            zooms.add(item, review.zooms)
        if record.hidden:
            self._add_hidden(item, record.hidden)

    def _get_reviewer_sources(self, name: str) -> tuple[ResponseBuilder, ResponseBuilder]:
        if name not in self._reviewers:
            if len(self._reviewers) == MAX_REVIEWERS:
                problem = f"a cell can have at most {MAX_REVIEWERS} reviewers, and {name!r:.60} is one more"
                raise InputError(problem, "Use the same model names in every record.", field="reviewers")
            self._reviewers[name] = ResponseBuilder(), ResponseBuilder()
        return self._reviewers[name]

    def _add_hidden(self, item: int, state: list[float]) -> None:
        if len(state) * len(self._hidden_items) != len(self._hidden):
            width = len(self._hidden) // len(self._hidden_items)
            raise ValueError(f"hidden has {len(state)} values, and earlier records have {width}")
        self._hidden.fromlist(state)
        self._hidden_items.append(item)

    def count_padding(self) -> tuple[int, int]:
        """Return the numbers of empty and of filled entries in the response, score and tag columns."""
        filled = sum(map(len, self._sources.values())) + sum(map(len, self._tags.values()))
        filled += sum(len(items) for items, _ in self._scores.values())
        width = sum(source.width for source in self._sources.values()) + len(self._tags) + len(self._scores)
        return self._item_count * width - filled, filled

    def build_columns(self, lazy: bool = False) -> dict[str, Any]:
        """Return the fields of a cell. With `lazy`, each array of the responses is built on first use."""
        count = self._item_count
        objects = np.fromiter(self._objects, object, len(self._objects)).reshape(count, 7).T
        numbers = np.frombuffer(self._numbers).reshape(count, 11)
        columns: dict[str, Any] = {
            "ids": objects[0],
            "screens": objects[1],
            "instructions": objects[2],
            "images": objects[3],
            "attention": objects[5],
            "page": objects[6],
            "sizes": numbers[:, :2],
            "targets": TargetColumns(numbers[:, 2:6], objects[4], numbers[:, 6].astype(bool)),
            "stated_correct": numbers[:, 7],
            "p_true": numbers[:, 8],
            "confidence_1s": numbers[:, 9],
            "confidence_2s": numbers[:, 10],
            "hidden": self._build_hidden_states(),
            "tags": {},
            "scores": {},
            "reviewers": {},
        }
        for name, tags in self._tags.items():
            columns["tags"][name] = scatter_values(count, None, list(tags), list(tags.values()))
        for name, (items, scores) in self._scores.items():
            columns["scores"][name] = scatter_values(count, nan, np.asarray(items), scores)
        for name, (greedy, zooms) in self._reviewers.items():
            columns["reviewers"][name] = ReviewColumns(
                greedy.build_columns(count, 1, lazy), zooms.build_columns(count, 0, lazy)
            )
        # Popped, so that each source's lists are freed before the next one's arrays are made.
        columns["greedy"] = self._sources.pop("greedy").build_columns(count, 1, lazy)
        for name in RESPONSE_LISTS:
            is_present = name in self._sources
            columns[name] = (
                self._sources.pop(name).build_columns(count, 0, lazy)
                if is_present
                else get_empty_responses(count)
            )
        return columns

    def _build_hidden_states(self) -> HiddenStates:
        rows = np.empty(self._item_count, np.int64)
        rows.fill(-1)
        if not (state_count := len(self._hidden_items)):
            return HiddenStates(_NO_STATES, rows)
        rows[self._hidden_items] = np.arange(state_count)
        return HiddenStates(np.frombuffer(self._hidden, np.float32).reshape(state_count, -1), rows)
