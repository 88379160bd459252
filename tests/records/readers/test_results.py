"""Result files of other tools, data frames, spreadsheets and published tables."""

import json

import msgspec
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.lines import get_input_error, write_lines
from support.synthetic import create_synthetic_cell, generate_synthetic_records

import misclick

SIZE = np.array([2560, 1440])
EVALUATE_OPTIONS = {"splits": 2, "draws": 0}
SCALES = {"pixels": np.ones(2), "fractions": 1 / SIZE, "thousandths": 1000 / SIZE}
ORIGINS = np.random.default_rng(0).integers(100, SIZE - 60, (90, 2))
HITS = [index % 3 > 0 for index in range(90)]
CLICKS = ORIGINS + np.where(np.array(HITS)[:, None], [30, 10], [-60, 10])


def create_entries(click="pred", target="bbox", click_frame="pixels", box_frame="pixels", is_xywh=False):
    boxes = np.hstack([ORIGINS, [60, 20] + ORIGINS * (not is_xywh)]) * np.tile(SCALES[box_frame], 2)
    return [
        {"img_path": f"{index}.png", "img_size": SIZE.tolist(), "is_correct": HITS[index]}
        | {target: boxes[index].tolist(), click: (CLICKS[index] * SCALES[click_frame]).tolist()}
        for index in range(len(HITS))
    ]


def assert_expected_cell(source, **options):
    [cell] = misclick.read(source, **options)
    assert cell.hit.tolist() == HITS
    np.testing.assert_allclose(cell.click, CLICKS)
    np.testing.assert_allclose(cell.targets.boxes, np.hstack([ORIGINS, np.add(ORIGINS, [60, 20])]), atol=0.01)
    return cell


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from(["pred", "predictedClick", "xy_out"]),
    st.sampled_from(["bbox", "gt_bbox", "rect"]),
    st.sampled_from(list(SCALES)),
    st.sampled_from(list(SCALES)),
    st.booleans(),
)
def test_labels_determine_fields_frames_and_box_format(click, target, click_frame, box_frame, is_xywh):
    decoys = [{"center": (origin + 5).tolist(), "crop": [0, 0, 2560, 1440]} for origin in ORIGINS]
    entries = create_entries(click, target, click_frame, box_frame, is_xywh)
    assert_expected_cell([decoy | entry for decoy, entry in zip(decoys, entries, strict=True)])


@pytest.mark.parametrize(
    "encode",
    [
        json.dumps,
        lambda entries: json.dumps({"correct": 60, "total": 90, "samples": entries}, indent=2),
        lambda entries: json.dumps({"config": [{"seed": 1}], "run": {"outputs": entries}}),
        lambda entries: json.dumps({f"item{index}": entry for index, entry in enumerate(entries)}),
        lambda entries: "\n".join(map(json.dumps, [{"seed": 1}, *entries, {"correct": 60}])),
    ],
)
def test_entries_are_found_in_any_container(tmp_path, encode):
    (path := tmp_path / "model.json").write_text(encode(create_entries()))
    assert assert_expected_cell(path).model == "model"


def test_lists_of_unidentified_items_require_a_selection(tmp_path):
    entries = create_entries()
    (path := tmp_path / "model.json").write_text(json.dumps({"web": entries[:9], "mobile": entries[9:]}))
    assert "entries=KEY" in str(get_input_error(path))
    assert_expected_cell(path, fields={"entries": "web,mobile"})


def test_contradicted_labels_list_the_fields_and_can_be_mapped(tmp_path, cli):
    entries = [entry | {"is_correct": True, "p": 0.5} for entry in create_entries()]
    path = write_lines(tmp_path / "model.jsonl", entries)
    message = str(get_input_error(path))
    assert "30 of 90 differ" in message
    assert "img_path, img_size, is_correct, bbox, pred, p." in message
    assert "--fields" in cli("score", path, "--out", tmp_path / "scores.csv").err
    cli("score", path, "--fields=correct=", "--fields=confidence=p", "--out", tmp_path / "scores.csv")
    assert pl.read_csv(tmp_path / "scores.csv")["p"].to_list() == [-0.5] * 90
    assert_expected_cell(path, fields={"correct": ""})
    for fields, expected in (({"clik": "pred"}, "Did you mean 'click'"), ({"click": "x"}, "no field 'x'")):
        with pytest.raises(misclick.InputError, match=expected):
            misclick.read(path, fields=fields)


def test_wrong_frame_is_not_accepted_for_an_inaccurate_model():
    entries = [
        entry | {"pred": [1, 1], "is_correct": index == 0} for index, entry in enumerate(create_entries())
    ]
    assert "no mapping reproduces" in str(get_input_error(entries))


def test_rare_conflict_keeps_the_label(caplog):
    entries = create_entries()
    entries[0]["is_correct"] = True
    [cell] = misclick.read(entries)
    assert (cell.hit.sum(), cell.targets.present.sum()) == (61, 89)
    assert "1 entries where they conflict" in caplog.text


def test_unlabelled_entries_with_two_clicks_are_ambiguous():
    entries = [entry | {"is_correct": None, "final_click": [5, 5]} for entry in create_entries()]
    assert "could be the click" in str(get_input_error(entries))
    assert_expected_cell(entries, fields={"click": "pred"})


def test_fractions_without_a_size_give_labels_only():
    entries = create_entries(click_frame="fractions", box_frame="fractions")
    [cell] = misclick.read(
        [{"img_path": "a.png", "bbox": entry["bbox"], "pred": entry["pred"]} for entry in entries]
    )
    assert (cell.hit.tolist(), cell.targets.present.any()) == (HITS, False)


@pytest.mark.parametrize("library", [pd, pl])
def test_data_frames_equal_files(tmp_path, library):
    assert_expected_cell(library.DataFrame(create_entries()))
    pd.DataFrame(create_entries()).to_csv(tmp_path / "results.csv")
    assert_expected_cell(tmp_path / "results.csv")
    frame = library.DataFrame(
        {"id": ["a", "b"], "correct": [True, False], "entropy": [0.5, None], "ui_type": ["icon", None]}
    )
    [cell] = misclick.read(frame.set_index("id") if library is pd else frame)
    assert (cell.ids.tolist(), cell.hit.tolist(), cell.tags["ui_type"].tolist()) == (
        ["a", "b"],
        [True, False],
        ["icon", None],
    )
    np.testing.assert_equal(cell.scores["entropy"], [0.5, np.nan])


def test_coordinate_columns_with_decimal_commas(tmp_path):
    columns = np.hstack([CLICKS, ORIGINS, np.add(ORIGINS, [60, 20])]).T.astype(float)
    frame = pd.DataFrame(dict(zip(["pred_x", "pred_y", "x1", "y1", "x2", "y2"], columns, strict=True)))
    frame.assign(hit=HITS, entropy=0.25).to_csv(tmp_path / "results.csv", sep=";", decimal=",")
    cell = assert_expected_cell(tmp_path / "results.csv")
    assert {name: values[0] for name, values in cell.scores.items()} == {"entropy": 0.25}


def test_workbook_with_a_title_and_a_sheet_of_notes(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("scores")
    for row in (
        ["Results"],
        [],
        ["ID", "Correct", "Entropy"],
        [1, True, 1.234e-12],
        [2, False, 1.234],
        [3, 1],
    ):
        sheet.append(row)
    workbook.save(path := tmp_path / "model.xlsx")
    [cell] = misclick.read(path)
    assert (cell.ids.tolist(), cell.hit.tolist()) == (["1", "2", "3"], [True, False, True])
    np.testing.assert_equal(cell.scores["entropy"], [1.234e-12, 1.234, np.nan])
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    assert "each hold a table" in str(get_input_error(path))


def test_public_functions_accept_the_same_inputs(tmp_path):
    records = list(generate_synthetic_records(200, width=0))
    dicts = json.loads(msgspec.json.encode(records))
    path = write_lines(tmp_path / "records.jsonl", dicts)
    expected = misclick.score(path, methods="ccp, msp")
    for source in ([path], records, iter(dicts), misclick.read(path), pd.DataFrame(dicts)):
        assert misclick.score(source, methods=["ccp", "msp"]).equals(expected)
    tables = [
        misclick.evaluate(source, methods="ccp", **EVALUATE_OPTIONS).metrics for source in (records, path)
    ]
    assert tables[0].equals(tables[1])
    gates = [misclick.fit_gate(source, risk=0.5, methods="ccp,msp") for source in ([path], dicts)]
    assert gates[0].decide(records[0]).p_error == gates[1].decide(records[0]).p_error
    assert "got int" in str(get_input_error([1]))


@pytest.mark.parametrize("box", [[40, 20, 20, 10], [0.2, 0.2, 0.3, 0.3]])
def test_items_in_the_original_screenspot_layout(tmp_path, box):
    (tmp_path / "screenspot_imgs").mkdir()
    Image.new("RGB", (200, 100)).save(image := tmp_path / "screenspot_imgs/a.png")
    image_field = "img_filename" if box[0] > 1 else "file_name"
    entry = {
        image_field: "a.png",
        "bbox": box,
        "instruction": "close",
        "data_type": "icon",
        "data_source": "ios",
    }
    (path := tmp_path / "screenspot_mobile.json").write_text(json.dumps([entry], indent=2))
    [item] = misclick.load_items(path).items
    assert (item.image, item.target.box) == (str(image), (40, 20, 60, 30))
    assert item.tags == {"ui_type": "icon", "source": "ios"}


@pytest.mark.parametrize(
    ("model", "dataset", "expected"),
    [
        ("Qwen/Qwen2.5-VL-7B-Instruct", "screenspot-pro", [("Q7xSP", 0.625)]),
        ("gpt-5.4-2026-03-05", "ssv2_300", [("openai_v2_300", 0.5)]),
        ("Qwen/Qwen2.5-VL-3B-Instruct", "screenspot-pro", []),
    ],
)
def test_long_table_matches_the_authors_names(tmp_path, model, dataset, expected):
    rows = [
        "Q7xSP,ccp,auroc,0,0.5",
        "Q7xSP,ccp,auroc,1,0.75",
        "Q7xSP,ccp,ause,0,2",
        "openai_v2_300,ccp,auroc,0,0.5",
    ]
    (path := tmp_path / "long.csv").write_text("\n".join(["cell_id,method,metric,seed_idx,value", *rows]))
    cell = create_synthetic_cell(60, width=0, model=model, dataset=dataset)
    evaluation = misclick.evaluate(cell, methods="ccp", published=path, **EVALUATE_OPTIONS)
    assert evaluation.tables["published"].select("cell", "published").rows() == expected


def test_long_and_wide_tables_give_the_same_transfer(tmp_path):
    wide = pl.DataFrame({"method": ["ccp", "hedge", "msp"], "a": [0.6, 0.7, 0.8], "b": [0.65, 0.75, 0.7]})
    wide.write_csv(tmp_path / "wide.csv")
    wide.unpivot(index="method", variable_name="cell_id", value_name="mean").write_csv(tmp_path / "long.csv")
    for name in ("wide.csv", "long.csv"):
        assert misclick.transfer(tmp_path / name).tables["transfer"]["rho"].item() == pytest.approx(0.5)


def test_malformed_target_and_empty_long_table_are_rejected(tmp_path):
    entries = create_entries()
    entries[3]["bbox"][0] = "n/a"
    assert get_input_error(entries).field == "records[3].bbox"
    (path := tmp_path / "long.csv").write_text("cell_id,method,metric,mean\n")
    assert "no row has the metric" in str(get_input_error(path, misclick.transfer))


@pytest.mark.parametrize("name", ["harness_lines.jsonl", "summary_with_results.json"])
def test_shared_cases_give_their_own_accuracy(shared, name):
    [cell] = misclick.read(shared.parent / "cases" / name)
    assert (len(cell), cell.hit.sum(), cell.targets.present.sum()) == (40, 24, 40)


@pytest.mark.parametrize(
    ("last_row", "expected"), [("Total,10,10,0,0,40,40,", [True]), ("total,9,9,0,0,5,5,0", [True, False])]
)
def test_a_total_row_is_not_an_item(tmp_path, last_row, expected):
    (path := tmp_path / "results.csv").write_text(
        f"image,pred_x,pred_y,x1,y1,x2,y2,hit\na,5,5,0,0,20,20,1\n{last_row}"
    )
    assert misclick.read(path)[0].hit.tolist() == expected
