"""Converts the responses of one source, such as the samples, to columns."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import nan
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from misclick.records.columns import RaggedArray, ResponseColumns, ResponseState
from misclick.records.schema import Response
from misclick.utils.arrays import Floats, Ints
from misclick.utils.lazy import LazyAttribute

Column = NDArray[Any]
ColumnReader = Callable[[list[Response]], Column]

_CHUNK_SIZE = 512
"""The number of responses that a builder retains before it converts them."""
NO_POINT, NO_BOX = (nan, nan), (nan, nan, nan, nan)
_NO_CROPS = np.broadcast_to(nan, (2**31, 2**20, 4))
"""A broadcast NaN that is sliced to the required shape, and allocates no memory."""
_STATE_BY_STATUS: dict[str | None, int] = {name: state for state, name in enumerate(ResponseState.NAMES)}
_OK_STATUSES = (None, "ok")
_NOT_ASKED = np.int32(ResponseState.NOT_ASKED)


def _read_states(responses: list[Response]) -> Column:
    states = [
        (ResponseState.OK if response.click else ResponseState.ABSTAINED)
        if response.status in _OK_STATUSES
        else _STATE_BY_STATUS[response.status]
        for response in responses
    ]
    return np.array(states, np.int32)


def _read_clicks(responses: list[Response]) -> Column:
    values: list[float] = []
    for response in responses:
        values += response.click if response.click and response.status in _OK_STATUSES else NO_POINT
    return np.array(values, float)


def _read_crops(responses: list[Response]) -> Column:
    values: list[float] = []
    for response in responses:
        values += response.crop or NO_BOX
    return np.array(values, float)


def _read_texts(responses: list[Response]) -> Column:
    return np.fromiter([response.text for response in responses], object, len(responses))


def _read_tokens(responses: list[Response]) -> Column:
    tokens = [tuple(map(sys.intern, response.tokens)) if response.tokens else None for response in responses]
    return np.fromiter(tokens, object, len(tokens))


def _create_token_readers(field_name: str) -> tuple[ColumnReader, ColumnReader]:
    """Return the readers of a field with one value per token: of the values, and of each response's count."""
    get_values = attrgetter(field_name)

    def read_values(responses: list[Response]) -> Column:
        values: list[float] = []
        for response in responses:
            values += get_values(response) or ()
        return np.array(values, float)

    def read_counts(responses: list[Response]) -> Column:
        return np.array([len(get_values(response) or ()) for response in responses], np.int64)

    return read_values, read_counts


_read_logprobs, _read_logprob_counts = _create_token_readers("logprobs")
_read_entropies, _read_entropy_counts = _create_token_readers("entropies")
_READERS = (
    *(_read_states, _read_clicks, _read_crops, _read_texts, _read_tokens),
    *(_read_logprobs, _read_logprob_counts, _read_entropies, _read_entropy_counts),
)


class ResponseBuilder:
    """Call `add` for the items in increasing order, then `build_columns` once."""

    def __init__(self) -> None:
        self.width = self._response_count = 0
        self.shape = 0, 0
        self._items: list[int] = []
        self._counts: list[int] = []
        self._answer_counts: list[int] = []
        self._pending: list[Response] = []
        self._chunks: dict[ColumnReader, list[Column]] = {}

    def __len__(self) -> int:
        return self._response_count

    def add(self, item: int, responses: Sequence[Response]) -> None:
        count = answer_count = len(responses)
        for response in responses:
            if response.status == "failed":
                answer_count -= 1
        self._response_count += count
        if count > self.width:
            self.width = count
        self._items.append(item)
        self._counts.append(count)
        self._answer_counts.append(answer_count)
        self._pending += responses
        if len(self._pending) >= _CHUNK_SIZE:
            for reader in _READERS:
                self._chunks.setdefault(reader, []).append(reader(self._pending))
            self._pending = []

    def build_columns(self, item_count: int, min_width: int, lazy: bool = False) -> ResponseColumns:
        """Return the columns. With `lazy`, each is built on first use, so the responses must not change."""
        self.shape = item_count, self.width or min_width
        # `__init__` takes every field, as `dataclasses.replace` requires.
        columns = object.__new__(_LazyResponseColumns)
        answer_counts = np.array(self._answer_counts, np.int64)
        if len(answer_counts) < self.shape[0]:
            answer_counts = scatter_values(self.shape[0], np.int64(0), self._items, answer_counts)
        columns.__dict__.update(builder=self, answer_counts=answer_counts)
        return columns if lazy else columns.materialize_columns()

    def read_values(self, reader: ColumnReader) -> Column:
        """Return the values of `reader` for all responses, as a flat array."""
        values = reader(self._pending)
        return np.concatenate([*self._chunks[reader], values]) if self._chunks else values

    def build_column(
        self, reader: ColumnReader, fill_value: Any, value_shape: tuple[int, ...] = ()
    ) -> Column:
        """Return items × responses × `value_shape`, with `fill_value` where an item has fewer responses."""
        values = self.read_values(reader)
        if self._response_count == self.shape[0] * self.shape[1]:
            return values.reshape(self.shape + value_shape)
        counts = scatter_values(self.shape[0], 0, self._items, self._counts)
        is_filled = np.arange(self.shape[1]) < counts[:, None]
        return scatter_values(
            self.shape + value_shape, fill_value, is_filled, values.reshape(-1, *value_shape)
        )


class _LazyColumn:
    """A field of `_LazyResponseColumns` with one value of `value_shape` for each response."""

    def __init__(self, reader: ColumnReader, fill_value: Any, *value_shape: int) -> None:
        self._reader, self._fill_value, self._value_shape = reader, fill_value, value_shape

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, columns: "_LazyResponseColumns", owner: type) -> Any:
        column = columns.builder.build_column(self._reader, self._fill_value, self._value_shape)
        columns.__dict__[self._name] = column
        return column


class _LazyResponseColumns(ResponseColumns):
    """Builds each field on first use. A decision on one record reads only a few of them."""

    builder: ResponseBuilder
    states: Any = _LazyColumn(_read_states, _NOT_ASKED)
    clicks: Any = _LazyColumn(_read_clicks, nan, 2)
    crops: Any = _LazyColumn(_read_crops, nan, 4)
    texts: Any = _LazyColumn(_read_texts, None)
    tokens: Any = _LazyColumn(_read_tokens, None)

    def materialize_columns(self) -> ResponseColumns:
        """Return equal columns that refer to no builder and no response."""
        crops = (
            _NO_CROPS[: len(self.crops), : self.crops.shape[1]] if np.isnan(self.crops).all() else self.crops
        )
        return ResponseColumns(
            self.answer_counts,
            self.states,
            self.clicks,
            crops,
            self.texts,
            self.tokens,
            self.logprobs.materialize_array(),
            self.entropies.materialize_array(),
        )

    @LazyAttribute
    def logprobs(self) -> "_LazyRaggedArray":
        return _LazyRaggedArray(self.builder, _read_logprobs, _read_logprob_counts)

    @LazyAttribute
    def entropies(self) -> "_LazyRaggedArray":
        return _LazyRaggedArray(self.builder, _read_entropies, _read_entropy_counts)


class _LazyRaggedArray(RaggedArray):
    """Builds `values` and `starts` on first use. The check for missing inputs reads only `lengths`."""

    def __init__(
        self, builder: ResponseBuilder, value_reader: ColumnReader, count_reader: ColumnReader
    ) -> None:
        self._builder, self._value_reader = builder, value_reader
        self.lengths = builder.build_column(count_reader, 0)

    def materialize_array(self) -> RaggedArray:
        return RaggedArray(self.values, self.starts, self.lengths)

    @LazyAttribute
    def values(self) -> Floats:
        return self._builder.read_values(self._value_reader)

    @LazyAttribute
    def starts(self) -> Ints:
        starts = np.zeros(self.lengths.shape, np.int64)
        if starts.size > 1:
            np.add.accumulate(self.lengths.ravel()[:-1], out=starts.ravel()[1:])
        return starts


@lru_cache(maxsize=64)
def get_empty_responses(item_count: int) -> ResponseColumns:
    """Return the zero-width columns of a source that no item has, which cells can share."""
    return ResponseBuilder().build_columns(item_count, 0)


def scatter_values(shape: int | tuple[int, ...], fill_value: Any, indices: Any, values: Any) -> Column:
    """Return an array of `shape` that has `values` at `indices`, and `fill_value` elsewhere."""
    column = np.full(shape, fill_value)
    column[indices] = values
    return column
