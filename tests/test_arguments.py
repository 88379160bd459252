"""Arguments of the wrong type or form get an error that names the right one."""

import numpy as np
import pytest

import misclick
from misclick.errors import InputError
from misclick.workflows.study import run_study


def test_only_as_a_string_is_not_iterated_by_character(tmp_path):
    with pytest.raises(InputError, match="no cell of the study matches"):
        run_study("studies/paper.toml", tmp_path / "out", only="absent", dry_run=True)


def click_origin(image, instruction):
    return 0, 0


@pytest.mark.parametrize("methods", [[click_origin], click_origin])
def test_function_as_a_method_name_is_rejected(methods):
    with pytest.raises(InputError, match="methods must hold names, got function"):
        misclick.score([{"id": 1, "greedy": {"click": [5, 5]}}], methods=methods)


@pytest.mark.parametrize("workflow", [misclick.capture, misclick.check])
def test_list_as_a_dataset_is_rejected(workflow, tmp_path):
    with pytest.raises(InputError, match="dataset must be a benchmark's name or a path, got list"):
        workflow(click_origin, [{"id": 1}], tmp_path / "out")


def test_function_without_a_scheme_is_rejected_with_the_syntax():
    with pytest.raises(InputError, match=r"python:FILE\.py:FUNCTION"):
        misclick.connect("agent:click")


def test_array_as_a_screenshot_is_rejected():
    with pytest.raises(InputError, match="must be a PIL image, a file's bytes or a path, got ndarray"):
        misclick.load_starter_gate().ask(click_origin, np.zeros((20, 20, 3), np.uint8), "Save")
