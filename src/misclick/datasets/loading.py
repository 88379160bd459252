"""Resolves a dataset's name or path, and loads its items."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from misclick.datasets.benchmark import Benchmark, find_images
from misclick.datasets.benchmarks import discover_benchmarks
from misclick.datasets.download import download_files, extract_screenshots, get_cache_directory
from misclick.datasets.item_file import read_item_file
from misclick.datasets.subsets import draw_stratified_subset
from misclick.errors import InputError, suggest_name
from misclick.records.file_input import get_stem
from misclick.records.readers.discovery import resolve_image
from misclick.records.schema import Item

ITEMS_FILE = "items.jsonl"


class Dataset(NamedTuple):
    name: str
    """The benchmark's name or the file's stem; the directory's name if that stem is `items`."""
    items: list[Item]


def load_items(
    dataset: str | os.PathLike[str], limit: int | None = None, *, subset: int | None = None, seed: int = 0
) -> Dataset:
    """Load the items of a dataset.

    Args:
       dataset: An item file; a directory with an `items.jsonl` or with one benchmark; `NAME:DIRECTORY`; or
           a benchmark's name, which downloads the files that the selected items need.
       limit: Keep only the first `limit` items, after `subset` is applied.
       subset: Draw this many items, stratified by their tags.
       seed: The seed of `subset`.

    Returns:
       The dataset's name and its items, each with an instruction and an absolute screenshot path.

    Raises:
       InputError: The dataset does not exist or is invalid, or `limit` or `subset` is less than 1.
       OSError: A download failed.
    """
    for option, value in (("limit", limit), ("subset", subset)):
        if value is not None and value < 1:
            raise InputError(f"`{option}` must be at least 1, got {value}", "Give 1 or more, or omit it.")

    def select_items(items: list[Item], strata: Sequence[str]) -> list[Item]:
        return (draw_stratified_subset(items, subset, strata, seed) if subset else items)[:limit]

    benchmark, path = locate_dataset(dataset)
    if benchmark is None:
        assert path is not None
        items = read_item_file(path)
        name = (get_stem(path) == "items" and path.resolve().parent.name) or get_stem(path)
        return Dataset(name, select_items(items, sorted({tag for item in items for tag in item.tags})))
    cache = get_cache_directory(benchmark.name)
    if path is None:
        download_files(benchmark.url, benchmark.annotations, cache)
    items = select_items(benchmark.read_items(path or cache), benchmark.strata)
    images = _locate_images(benchmark, path, items) if path else _download_images(benchmark, cache, items)
    for item in items:
        resolve_image(item, str(images.absolute()))
    return Dataset(benchmark.name, items)


def locate_dataset(dataset: str | os.PathLike[str]) -> tuple[Benchmark | None, Path | None]:
    """Return `(benchmark, None)` for a download, `(benchmark, directory)`, or `(None, item_file)`."""
    if not isinstance(dataset, str | os.PathLike):
        problem = f"dataset must be a benchmark's name or a path, got {type(dataset).__name__}"
        raise InputError(problem, "Save the screenshots, and write the items to a JSON Lines file.")
    benchmarks, path = discover_benchmarks(), Path(dataset).expanduser()
    name, _, directory = os.fspath(dataset).partition(":")
    if benchmark := benchmarks.get(name.lower()):
        if directory:
            return benchmark, Path(directory).expanduser()
        # A directory that only shares the name, such as an earlier run, is not the benchmark.
        return benchmark, path if benchmark.find_annotations(path) else None
    if path.is_file():
        return None, path
    if not path.is_dir():
        remedy = "Check the path." if path.suffix or len(path.parts) > 1 else suggest_name(name, benchmarks)
        raise InputError("there is no such benchmark, file or directory", remedy, file=path)
    if (path / ITEMS_FILE).is_file():
        return None, path / ITEMS_FILE
    matches = [benchmark for benchmark in benchmarks.values() if benchmark.find_annotations(path)]
    if not matches:
        if len(files := list(path.glob("*.jsonl"))) == 1:
            return None, files[0]
        raise InputError(
            f"this directory holds no {ITEMS_FILE} and no benchmark", "Give a file of items.", file=path
        )
    if len(matches) > 1:
        problem = f"this directory holds {' and '.join(benchmark.name for benchmark in matches)}"
        raise InputError(problem, f"Choose one, as in {matches[0].name}:{path}.", file=path)
    return matches[0], path


def _locate_images(benchmark: Benchmark, directory: Path, items: list[Item]) -> Path:
    """Return the screenshot directory. A missing screenshot fails only its own items, when it is opened."""
    if images := find_images(directory, [item.image or "" for item in items]):
        return images
    if benchmark.archive and (archive := next(directory.rglob(benchmark.archive), None)):
        return _extract_images(benchmark, archive, items)
    return directory / benchmark.images


def _download_images(benchmark: Benchmark, cache: Path, items: list[Item]) -> Path:
    if benchmark.archive:
        download_files(benchmark.url, [benchmark.archive], cache)
        return _extract_images(benchmark, cache / benchmark.archive, items)
    download_files(benchmark.url, {f"{benchmark.images}/{item.image}" for item in items}, cache)
    return cache / benchmark.images


def _extract_images(benchmark: Benchmark, archive: Path, items: list[Item]) -> Path:
    images = get_cache_directory(benchmark.name) / benchmark.images
    extract_screenshots(archive, {item.image or "" for item in items}, images)
    return images
