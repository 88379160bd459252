"""Runs the manual's examples in page order, and checks that the manual is complete."""

import re

import pytest
import typer
from support.manual import BLOCK, ROOT, check_outputs, is_same_output, iter_examples, run_examples

import misclick
from misclick.cli.app import app
from misclick.scores.registry import REGISTRY

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED_PAGES = sorted((ROOT / "tests" / "data" / "manual-0.1.0").glob("*.md"))
"""The examples of the released manual. Programs that follow them must keep working, so never edit them."""


def iter_command_names(command, prefix=""):
    for name, subcommand in command.commands.items():
        if hasattr(subcommand, "commands"):
            yield from iter_command_names(subcommand, f"{prefix}{name} ")
        else:
            yield prefix + name


def parse_reference(page_name, heading_pattern):
    """Return the code of each entry's examples, by the entry's name."""
    parts = re.split(heading_pattern, (ROOT / "docs" / page_name).read_text("utf-8"), flags=re.M)
    return {
        name: "".join(text for *_, text in BLOCK.findall(section))
        for name, section in zip(parts[1::2], parts[2::2], strict=True)
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(iter_examples(page))] + RELEASED_PAGES,
    ids=lambda page: f"{'released ' * (page in RELEASED_PAGES)}{page.name}",
)
def test_the_examples_run_and_print_their_output(page, tmp_path, monkeypatch, cli, own_methods):
    monkeypatch.chdir(tmp_path)
    check_outputs(page, run_examples(page, cli))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ("ccp 0.607 of 306 \n", True),
        ("ccp 0.608 of 306", True),
        ("ccp 0.609 of 306", False),
        ("ccp 0.607 of 307", False),
        ("msp 0.607 of 306", False),
        ("ccp 0.607 of 306\n0.5", False),
    ],
)
def test_output_may_differ_only_by_rounding(actual, expected):
    assert is_same_output("ccp 0.607 of 306", actual) == expected


def test_stale_output_fails_and_is_updated_on_request(tmp_path, monkeypatch):
    page, template = tmp_path / "page.md", '```python\nprint(2)\n```\n\n```text title="Output"\n{}\n```\n'
    page.write_text(template.format(1))
    monkeypatch.delenv("UPDATE_DOCS", raising=False)
    with pytest.raises(AssertionError, match="make update-docs"):
        check_outputs(page, run_examples(page, cli=None))
    monkeypatch.setenv("UPDATE_DOCS", "1")
    check_outputs(page, run_examples(page, cli=None))
    assert page.read_text() == template.format(2)


def test_every_export_has_a_reference_entry_with_an_example():
    examples = parse_reference("reference.md", r"^::: misclick\.(\w+)$")
    assert set(examples) == set(misclick._PUBLIC)
    assert [name for name, code in examples.items() if not re.search(rf"misclick\.{name}\b", code)] == []


def test_every_command_has_a_reference_entry_with_an_example():
    examples = parse_reference("commands.md", r"^### `misclick ([\w -]+)`$")
    assert set(examples) == set(iter_command_names(typer.main.get_command(app)))
    assert [name for name, code in examples.items() if f"misclick {name}" not in code] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    text = BLOCK.sub("", page.read_text("utf-8"))
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_page_is_listed_and_every_method_described(own_methods):
    readme, methods = PAGES[0].read_text("utf-8"), (ROOT / "docs/methods.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    assert len(REGISTRY) >= 30
    assert [name for name in REGISTRY if f"`{name}`" not in methods] == []


def test_pages_that_messages_name_exist():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    assert {name for name in re.findall(r"docs/[\w-]+\.md", source) if not (ROOT / name).exists()} == set()


def test_paths_in_the_architecture_page_exist():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = re.findall(r"`(\w+/[\w/.]*)`", text)
    assert len(paths) > 20
    assert [
        path for path in paths if not ((ROOT / path).exists() or (ROOT / "src/misclick" / path).exists())
    ] == []
