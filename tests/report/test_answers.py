"""The figures of an answer card."""

import html
import json
import re
import shlex

import msgspec
from support.lines import write_lines
from support.synthetic import generate_synthetic_records

import misclick
from misclick.evaluation.tables import build_table
from misclick.report.answers import build_recommendation
from misclick.report.commands import build_commands
from misclick.report.view import build_cell_views


def test_the_named_command_reproduces_the_gate_figures(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = generate_synthetic_records(600, width=0)
    (tmp_path / "my records.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(records))
    evaluation = misclick.evaluate("my records.jsonl", "out", splits=2, draws=0, seed=3)
    page = html.unescape((tmp_path / "out" / "report.html").read_text("utf-8"))
    assert "misclick evaluate 'my records.jsonl' --splits 2 --seed 3 --draws 0 --out results" in page
    command = re.search(r"The gate: <code>misclick (.*?)</code>", page)[1]
    summary = json.loads(cli(*shlex.split(command), "--json").out)
    shares = {row["risk"]: row["share"] for row in summary["risk_against_share"]}
    assert dict(evaluation.gate_fit.select("risk", "share").rows()).items() <= shares.items()
    assert shares[0.3] > 0
    assert f"With no gate, <strong>{summary['ungated_miss_rate']:.1%}</strong>" in page


def test_the_named_commands_carry_mapped_fields_and_the_second_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for model in "first", "second":
        entries = [{"id": f"item{row}", "ok": row % 3 > 0, "note": model} for row in range(30)]
        write_lines(tmp_path / "data" / f"{model}.jsonl", entries)
    evaluation = misclick.evaluate("data", splits=1, draws=0, fields={"correct": "ok"})
    pair = {"model": "first", "dataset": "default", "reviewer": "second", "risk": 0.1}
    evaluation.tables["second_models"] = build_table(
        "second_models", [pair | {"share": 1, "model_alone_share": 0}]
    )
    views = build_cell_views(evaluation)
    commands = build_commands(build_recommendation(views[0]), views, evaluation.provenance["settings"])
    assert commands.gate_fit.startswith("misclick gate fit data/first.jsonl --fields correct=ok ")
    assert commands.second_model.startswith(
        "misclick evaluate data/first.jsonl data/second.jsonl --fields correct=ok"
    )
