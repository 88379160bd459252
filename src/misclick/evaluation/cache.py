"""Caches each cell's tables in the output directory, so that adding a cell does not recompute the others."""

import hashlib
import io
import logging
import platform
from collections.abc import Collection
from functools import cache
from importlib.metadata import version
from pathlib import Path

import msgspec
import polars as pl

from misclick.click_models.hit_model import STARTER_MODEL_FILENAME
from misclick.evaluation.config import EvaluationConfig
from misclick.evaluation.tables import Tables
from misclick.records.cell import Cell
from misclick.scores.discovery import get_all_methods

logger = logging.getLogger(__name__)


class EvaluationCache:
    """A cache keyed by file hashes, and therefore limited to `loaded_cells`, which were just read from files."""

    def __init__(
        self, directory: Path | None, config: EvaluationConfig, loaded_cells: Collection[Cell]
    ) -> None:
        # The cache key does not cover the code of user-defined methods.
        is_enabled = directory and all(method.is_builtin for method in get_all_methods().values())
        self._directory, self._config, self._cacheable_cells = (
            directory,
            config,
            loaded_cells if is_enabled else (),
        )
        self._versions = get_library_versions()
        self.files: dict[str, bytes] = {}
        """Cache entries to write with the outputs, by relative path."""

    def get_tables(self, *cells: Cell, reviewer: str | None = None) -> Tables | None:
        """Return the cached tables of a cell or a pair of cells, or None on a cache miss."""
        name = self._get_entry_name(cells, reviewer)
        if not (name and self._directory):
            return None
        try:
            data = (self._directory / name).read_bytes()
            encoded_tables = msgspec.msgpack.decode(data, type=dict[str, bytes])
            tables = {table: pl.read_parquet(encoded) for table, encoded in encoded_tables.items()}
        except (OSError, msgspec.DecodeError, pl.exceptions.PolarsError):
            return None
        logger.debug("Cache hit for %s", ", ".join(cell.name for cell in cells))
        self.files[name] = data
        return tables

    def store_tables(self, tables: Tables, *cells: Cell, reviewer: str | None = None) -> Tables:
        """Add `tables` to `files` if the cells are cacheable, and return them."""
        if name := self._get_entry_name(cells, reviewer):
            self.files[name] = msgspec.msgpack.encode(
                {table: _encode_parquet(tables[table]) for table in tables}
            )
        return tables

    def _get_entry_name(self, cells: tuple[Cell, ...], reviewer: str | None) -> str | None:
        if not all(cell in self._cacheable_cells and cell.origin.files for cell in cells):
            return None
        inputs = [(cell.model, cell.dataset, sorted(cell.origin.files.values())) for cell in cells]
        key = repr((_hash_source_code(), self._versions, self._config, inputs, reviewer))
        return f".cache/{hashlib.sha256(key.encode()).hexdigest()[:32]}"


def get_library_versions() -> dict[str, str]:
    """Return the version of Python and of each package that an evaluation's results depend on."""
    packages = {name: version(name) for name in ("misclick", "numpy", "scipy", "numba", "polars")}
    return packages | {"python": platform.python_version()}


def _encode_parquet(table: pl.DataFrame) -> bytes:
    table.write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


@cache
def _hash_source_code() -> str:
    """Hash the package's source and starter model, so that a change to either invalidates the cache."""
    package = Path(__file__).parents[1]
    sources = sorted([*package.rglob("*.py"), *package.rglob(STARTER_MODEL_FILENAME)])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
