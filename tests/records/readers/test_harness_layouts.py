"""Synthetic result files in the layouts of public grounding harnesses give their accuracy, or an error."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from support.lines import get_input_error, write_lines

import misclick

ITEM_COUNT = 60


@dataclass
class Answer:
    index: int
    size: list
    box: list
    click: list
    hit: bool

    @property
    def xywh(self):
        return [*self.box[:2], self.box[2] - self.box[0], self.box[3] - self.box[1]]

    @property
    def item(self):
        return {"img_filename": f"{self.index // 2}.png", "instruction": f"open panel {self.index}"}

    @property
    def original_item(self):
        return self.item | {"bbox": self.xywh, "data_type": "icon", "data_source": "ios"}

    def normalize_coordinates(self, coordinates, unit=1):
        return (np.divide(coordinates, np.resize(self.size, len(coordinates))) * unit).round(4).tolist()


def generate_answers():
    rng = np.random.default_rng(0)
    for index in range(ITEM_COUNT):
        size = [[2560, 1440], [1170, 2532], [960, 540]][index // 2 % 3]
        x, y = rng.integers(100, np.subtract(size, 100)).tolist()
        hit = index % 5 > 1
        yield Answer(index, size, [x, y, x + 80, y + 40], [x + (50 if hit else -70), y + 15], hit)


ANSWERS = list(generate_answers())


def create_pro_entry(answer, **overrides):
    return {
        "img_path": f"images/{answer.index}.png",
        "prompt_to_evaluate": f"open panel {answer.index}",
        "gt_type": "positive",
        "pred": answer.click,
        "bbox": answer.box,
        "correctness": "correct" if answer.hit else "wrong",
    } | overrides


def create_lmms_entry(answer):
    box = answer.normalize_coordinates(answer.box)
    result = {
        "pred": answer.normalize_coordinates(answer.click * 2),
        "ann_id": f"{answer.index // 2}.png",
        "bbox": box,
    }
    return {
        "doc_id": answer.index,
        "doc": {"file_name": result["ann_id"], "bbox": box, "instruction": f"open panel {answer.index}"},
        "target": "",
        "filtered_resps": [str(result["pred"])],
        "screenspot_IoU": result,
        "screenspot_Center_ACC": result,
    }


def create_unlabelled_entry(answer, **fields):
    return answer.item | {"bbox": answer.box} | fields


LAYOUTS = {
    "screenspot-pro with samples": lambda a: create_pro_entry(a, samples=[{"pred": [1, 2]}], org_info=a.item),
    "screenspot-pro with record field names": lambda a: create_pro_entry(a, page="home", attention="flash"),
    "screenspot-pro without a size": lambda a: create_pro_entry(a, pred=a.normalize_coordinates(a.click)),
    "screenspot-pro in thousandths without a size": lambda a: create_pro_entry(
        a, pred=a.normalize_coordinates(a.click, 1000)
    ),
    "screenspot-pro on a resized image": lambda a: create_pro_entry(
        a, pred=np.multiply(a.click, 0.7).tolist(), img_size=a.size
    ),
    "screenspot-pro with y first": lambda a: create_pro_entry(a, pred=a.click[::-1]),
    "screenspot-pro with top-k clicks": lambda a: create_pro_entry(a, pred=[a.click, [5, 5], [9, 9]]),
    "screenspot-pro with two clicks": lambda a: create_pro_entry(a, pred=[a.click, [5, 5]]),
    "screenspot-pro with stages": lambda a: create_pro_entry(a, pred=[5, 5], final_prediction=a.click),
    "screenspot-pro with several label fields": lambda a: create_pro_entry(a, hit=a.hit, correct=int(a.hit)),
    "seeclick": lambda a: {
        "img_path": a.item["img_filename"],
        "text": a.item["instruction"],
        "bbox": a.normalize_coordinates(a.box),
        "pred": a.normalize_coordinates(a.click),
        "type": "icon",
        "source": "ios",
    },
    "seeclick with a label": lambda a: a.original_item | {"corr_action": int(a.hit), "pred": "raw text"},
    "uground": lambda a: a.original_item | {"output": str(tuple(a.click)), "scale": 1.0},
    "uground with a scale": lambda a: (
        a.original_item | {"output": f"({a.click[0] // 2}, {a.click[1] // 2})", "scale": 0.5}
    ),
    "gui-actor": lambda a: {
        "file_name": a.item["img_filename"],
        "instruction": a.item["instruction"],
        "img_size": a.size,
        "bbox_x1y1x2y2": a.normalize_coordinates(a.box),
        "hit_top1": int(a.hit),
        "overlap_top1": 1,
        "hit_topk": 1,
    },
    "osworld-g": lambda a: {
        "id": f"item-{a.index}",
        "image_size": a.size,
        "box_type": "bbox",
        "box_coordinates": a.xywh,
        "predicted_coords": a.click * 2,
        "is_correct": a.hit,
    },
    "vlmevalkit": lambda a: {
        "img_path": a.item["img_filename"],
        "text": a.item["instruction"],
        "bbox": str(a.box),
        "parsed_bbox": a.normalize_coordinates(a.box),
        "match": a.hit,
        "is_wrong_format": False,
        "pred": a.normalize_coordinates(a.click),
    },
    "lmms-eval": create_lmms_entry,
    "showui": lambda a: {
        "img_path": a.item["img_filename"],
        "meta": {"task": a.item["instruction"], "bbox": a.xywh, "img_size": a.size},
        "sentence": str(a.normalize_coordinates(a.click)),
        "gt_bbox": a.normalize_coordinates(a.box),
        "pred_point": a.normalize_coordinates(a.click),
        "acc": int(a.hit),
    },
    "numeric label named score": lambda a: create_unlabelled_entry(a, pred=a.click, score=float(a.hit)),
    "label named success": lambda a: create_unlabelled_entry(a, response="click(...)", success=a.hit),
    "label named result": lambda a: create_unlabelled_entry(
        a, pred=a.normalize_coordinates(a.click, 1000), result="correct" if a.hit else "wrong"
    ),
    "label with a prefix": lambda a: create_unlabelled_entry(
        a, pred=np.multiply(a.click, 0.9).tolist(), grounding_correct=a.hit
    ),
    "label of -1 for a format error": lambda a: create_unlabelled_entry(
        a, pred=a.click if a.index else None, correct=int(a.hit) if a.index else -1
    ),
    "null label for a format error": lambda a: create_unlabelled_entry(
        a, pred=a.click if a.index else None, correct=a.hit if a.index else None
    ),
    "unlabelled with an explicit box format": lambda a: a.item | {"bbox_xywh": a.xywh, "pred": a.click},
    "unlabelled with a column per coordinate": lambda a: (
        a.item | dict(zip(["x", "y", "x1", "y1", "x2", "y2"], a.click + a.box, strict=True))
    ),
    "unlabelled in thousandths": lambda a: create_unlabelled_entry(
        a, pred=a.normalize_coordinates(a.click, 1000), img_size=a.size
    ),
    "unlabelled with an action string": lambda a: create_unlabelled_entry(
        a, prediction=f"pyautogui.click(x={a.click[0]}, y={a.click[1]})"
    ),
    "unlabelled in two text formats": lambda a: create_unlabelled_entry(
        a, prediction=f"({a.click[0]}, {a.click[1]})" if a.index % 2 else f"x={a.click[0]}, y={a.click[1]}"
    ),
    "unlabelled in thousandths without a size": lambda a: create_unlabelled_entry(
        a, pred=a.normalize_coordinates(a.click, 1000)
    ),
    "unlabelled on a resized image": lambda a: create_unlabelled_entry(
        a, pred=np.multiply(a.click, 0.7).tolist(), img_size=a.size
    ),
    "unlabelled with y first": lambda a: create_unlabelled_entry(a, pred=a.click[::-1], img_size=a.size),
    "unlabelled with two clicks": lambda a: create_unlabelled_entry(a, pred=[a.click, [5, 5]]),
    "unlabelled with a predicted xywh box": lambda a: create_unlabelled_entry(
        a, pred_bbox=[a.click[0] - 5, a.click[1] - 5, 10, 10]
    ),
    "unlabelled in mixed frames": lambda a: create_unlabelled_entry(
        a, pred=a.click if a.index % 3 else a.normalize_coordinates(a.click), img_size=a.size
    ),
}

ERROR_BY_LAYOUT = {
    "label named success": "'success' could be the label",
    "label named result": "'result' could be the label",
    "label of -1 for a format error": "a label must be true or false, got -1",
    "unlabelled in thousandths without a size": "in another frame",
    "unlabelled on a resized image": "x multiplied by 1.4",
    "unlabelled with y first": "x and y swapped",
}
EXPECTED_HITS = [answer.hit for answer in ANSWERS]
PRO_ENTRIES = list(map(create_pro_entry, ANSWERS))


def write_document(tmp_path, document):
    (path := tmp_path / "model.json").write_text(json.dumps(document, indent=1))
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_its_own_hits_or_names_the_fields(tmp_path, layout):
    path = write_lines(tmp_path / "model.jsonl", list(map(LAYOUTS[layout], ANSWERS)))
    if layout in ERROR_BY_LAYOUT:
        message = str(get_input_error(path))
        assert ERROR_BY_LAYOUT[layout] in message
        assert "The entries have the fields: img_filename, instruction, bbox" in message
    else:
        [cell] = misclick.read(path)
        assert (cell.hit.tolist(), cell.labelled.all()) == (EXPECTED_HITS, True)
        has_click = cell.greedy.clicked[:, 0]
        np.testing.assert_allclose(
            cell.click[has_click], np.array([a.click for a in ANSWERS])[has_click], atol=2
        )


def test_spreadsheet_of_raw_actions_gives_its_hits(tmp_path):
    entries = list(map(LAYOUTS["unlabelled with an action string"], ANSWERS))
    pd.DataFrame(entries).to_excel(path := tmp_path / "model.xlsx")
    assert misclick.read(path)[0].hit.tolist() == EXPECTED_HITS


def test_unlabelled_reasoning_text_is_not_counted_as_misses():
    entries = [
        create_unlabelled_entry(a, prediction=f"{'Step 1: ' * (a.index % 2)}click{tuple(a.click)}")
        for a in ANSWERS
    ]
    assert "30 values of 'prediction' are not one point" in str(get_input_error(entries))


@pytest.mark.parametrize("names", [("first_correct", "final_correct"), ("first", "final")])
def test_labels_of_two_stages_are_ambiguous(names):
    def create_labels(*labels):
        values = labels if "correct" in names[0] else [{"correct": label} for label in labels]
        return dict(zip(names, values, strict=True))

    entries = [create_unlabelled_entry(a, pred=a.click, **create_labels(a.index < 9, a.hit)) for a in ANSWERS]
    assert "could be the label, and they differ" in str(get_input_error(entries))


def test_inverted_labels_are_refused():
    entries = [create_pro_entry(answer, correctness=not answer.hit) for answer in ANSWERS]
    assert "60 of 60 differ" in str(get_input_error(entries))


@pytest.mark.parametrize(
    "document",
    [
        {"web": {"details": PRO_ENTRIES[:20], "acc": 0.6}, "mobile": {"details": PRO_ENTRIES[20:]}},
        {
            "results": PRO_ENTRIES,
            "failures": [entry for entry in PRO_ENTRIES if entry["correctness"] == "wrong"],
        },
    ],
)
def test_disjoint_lists_are_joined_and_excerpts_are_ignored(tmp_path, document):
    assert misclick.read(write_document(tmp_path, document))[0].hit.tolist() == EXPECTED_HITS


@pytest.mark.parametrize(("accuracy", "is_reported"), [(0.6, False), (60.0, False), (0.5, True)])
def test_summary_that_differs_from_the_entries_is_reported(tmp_path, caplog, accuracy, is_reported):
    misclick.read(write_document(tmp_path, {"accuracy": accuracy, "results": PRO_ENTRIES}))
    assert ("its summary states an accuracy" in caplog.text) == is_reported


def test_every_command_that_reads_results_maps_fields(tmp_path, cli):
    paths = [
        write_lines(
            tmp_path / f"{name}.jsonl", [a.item | {"rect": a.box, "xy": a.click, "m": name} for a in ANSWERS]
        )
        for name in ("agent", "reviewer")
    ]
    options = [paths[0], "--fields=click=xy", "--fields=target=rect", "--json"]
    assert {row["model"] for row in json.loads(cli("methods", *options).out)} == {"agent"}
    options += ["--reviewer", paths[1]]
    cli("gate", "fit", *options, "--risk=0.9", "--out", tmp_path / "gate.json")
    decided = cli("gate", "decide", tmp_path / "gate.json", *options, "--out", tmp_path / "decisions.csv")
    assert json.loads(decided.out)["items"] == ITEM_COUNT
