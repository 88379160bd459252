import os
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace
from support.synthetic import create_synthetic_cell, generate_synthetic_records

import misclick
from misclick import Cell, InputError

PLUGIN = '''
import misclick

@misclick.method(needs={"click"})
def rightness(cell):
    """How far right the click is."""
    return cell.click[:, 0]
'''


def test_plugin_file_registers_method(cli, worked, tmp_path, own_methods):
    (tmp_path / "mine.py").write_text(PLUGIN)
    outcome = cli(
        "score", worked / "records.jsonl", "--out", tmp_path / "s.csv", "--plugin", tmp_path / "mine.py"
    )
    assert outcome.code == 0
    assert "rightness" in (tmp_path / "s.csv").read_text().splitlines()[0]


def test_entry_point_registers_method(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[misclick.methods]\nmine = mine\n")
    command, environment = (
        [sys.executable, "-m", "misclick", "methods"],
        os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    assert "rightness" in subprocess.check_output(command, env=environment, text=True)


def test_method_is_fitted_on_calibration_rows_only(own_methods):
    sizes = []

    def fit_sign(cell, miss):
        sizes.append(len(cell))
        return {"sign": np.sign(cell.p_true[miss].mean() - cell.p_true[~miss].mean())}

    @misclick.method(needs={"p_true"}, fit=fit_sign)
    def signed(fitted, cell):
        return fitted["sign"] * cell.p_true

    metrics = misclick.evaluate(
        create_synthetic_cell(300, width=0), methods=["signed"], splits=3, draws=0
    ).metrics
    assert metrics.filter(metric="auroc")["mean"].item() > 0.55
    assert max(sizes) == 60


def test_invalid_method_raises_input_error(own_methods):
    with pytest.raises(InputError, match="samples"):
        misclick.method(needs={"sample"})
    for arguments in ([], [len], [{"click"}]):
        with pytest.raises(InputError, match=r"@misclick\.method\(needs="):
            misclick.method(*arguments)
    for name in ("ccp", "fused"):
        with pytest.raises(InputError, match="cannot be called"):

            def score_function(cell): ...

            score_function.__name__ = name
            misclick.method(needs={"click"})(score_function)

    @misclick.method(needs={"click"})
    def wide(cell):
        return cell.click

    with pytest.raises(InputError, match="one number for each item"):
        misclick.score(create_synthetic_cell(5, width=0))


def test_imported_score_does_not_shadow_builtin_method():
    records = [
        replace(r, scores={"ccp": 1.0, "sep": 2.0, "mine": 3.0})
        for r in generate_synthetic_records(9, width=0)
    ]
    methods = misclick.evaluate(Cell.from_records(records), splits=1, draws=0).methods
    assert set(methods.filter(family="imported")["method"]) == {"ccp_imported", "sep", "mine"}
