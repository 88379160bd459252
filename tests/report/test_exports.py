import csv
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.synthetic import generate_synthetic_records

import misclick
from misclick.report.tables.text_formats import escape_latex, escape_markdown

TEXT = st.text(st.sampled_from("\\{}$&%#^_~[]*|<>`\n aé"))
LATEX_ESCAPE_PATTERN = (
    r"\\(textbackslash|textasciicircum|textasciitilde|textless|textgreater|textbar)\{\}"
    r"|\\[&%$#_{}]|\{[\[\]*]\}"
)


@given(TEXT)
def test_escaping_leaves_no_markup(text):
    assert not re.search(r"[\\{}$&%#^_~\n]", re.sub(LATEX_ESCAPE_PATTERN, "", escape_latex(text)))
    assert not re.search(r"[\\`*\[\]<>|\n]", re.sub(r"\\.", "", escape_markdown(text)))


def test_latex_tables_preserve_columns_and_escape_commands(evaluation):
    tables = {name: data.decode() for name, data in misclick.export(evaluation, ["tex"]).items()}
    assert {"tables/overview.tex", "tables/heat_map.tex"} <= tables.keys()
    assert r"\textbackslash{}input\{x\}" in tables["tables/overview.tex"]
    for name, table in tables.items():
        rows = [line for line in table.splitlines() if line.endswith(r"\\")]
        assert len({len(re.findall(r"(?<!\\)&", row)) for row in rows}) == 1, name
        assert r"\input" not in table
        assert re.fullmatch(r"tables/[\w-]+\.tex", name)


def test_no_csv_entry_is_a_formula(report_directory):
    entries = {
        entry for path in report_directory.glob("*.csv") for row in csv.reader(path.open()) for entry in row
    }
    assert "'=SUM(A1)" in entries
    assert not [entry for entry in entries if entry.startswith("=")]


def test_figures_are_valid_files(evaluation):
    files = misclick.export(evaluation, ["pdf", "svg"])
    assert sum(name.endswith("risk_coverage.pdf") for name in files) == 3
    for name, data in files.items():
        assert (
            data.startswith(b"%PDF")
            if name.endswith("pdf")
            else ElementTree.fromstring(data).tag.endswith("svg")
        )


def test_jupyter_html_is_escaped(evaluation):
    shown = evaluation._repr_html_()
    assert ("<table" in shown, "<script>" in shown) == (True, False)
    assert evaluation.leaderboard()["auroc"].null_count() < 3


def test_printed_evaluation_and_leaderboard_show_the_auroc(evaluation):
    best = evaluation.leaderboard().row(0, named=True)
    assert f"{best['auroc']:.4f}"[:-1] in str(evaluation.leaderboard())
    cell = evaluation.cells.row(0, named=True)
    assert re.search(rf"{cell['accuracy']:.3f} +\| {cell['best']} ", str(evaluation))


def test_export_rejects_unknown_format(evaluation):
    with pytest.raises(misclick.InputError, match="tex"):
        misclick.export(evaluation, ["latex"])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", [b"booktabs", b"booktabs,graphicx"])
def test_latex_tables_compile(evaluation, tmp_path, packages):
    latin_letters = "".join(map(chr, range(0xA1, 0x180)))
    cells = [
        misclick.Cell.from_records(generate_synthetic_records(60, seed=seed, width=0), name, "données")
        for seed, name in enumerate(["通义 Модель β 🙂", latin_letters])
    ]
    tables = [
        *misclick.export(evaluation, ["tex"]).values(),
        *misclick.export(misclick.evaluate(cells, splits=2, draws=10), ["tex"]).values(),
    ]
    preamble = rb"\documentclass{article}\usepackage{%b}\begin{document}" % packages
    (tmp_path / "paper.tex").write_bytes(b"\n\n".join([preamble, *tables, rb"\end{document}"]))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert process.returncode == 0, process.stdout[-1500:].decode(errors="replace")
    assert (rb"Overfull \hbox" in process.stdout) == (b"graphicx" not in packages)
    assert (tmp_path / "paper.pdf").read_bytes().startswith(b"%PDF")
