"""Runs a page of the manual.

A Python block is executed, and so is each `misclick` line of a shell block. A block whose title is a file name
is saved under that name instead. A block with the title "Output" states what the block before it prints.
"""

import io
import os
import re
import shlex
import sys
from contextlib import redirect_stdout
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r'^(<!-- not run: [^\n]+ -->\n+)?```(\w*)(?: title="([^"]+)")?\n(.*?)^```$', re.M | re.S)
_DECIMAL = re.compile(r"(\d+\.\d+)")


def iter_examples(page):
    """Yield `("file", (name, text))`, `("python", source)` and `("commands", argument_lists)`."""
    for block in BLOCK.finditer(page.read_text("utf-8")):
        if example := _parse_example(block):
            yield example


def _parse_example(block):
    skip_marker, language, title, text = block.groups("")
    if skip_marker:
        return None
    if Path(title).suffix:
        return "file", (title, text)
    if language == "python":
        return "python", text
    lines = [line for line in text.replace("\\\n", " ").splitlines() if line.startswith("misclick ")]
    if language == "sh" and lines:
        return "commands", [shlex.split(line, comments=True)[1:] for line in lines]
    return None


def run_examples(page, cli):
    """Run the page in the working directory. Return each Output block's match, with the actual output."""
    namespace, outputs, stdout = {"__name__": "example"}, [], None
    module_names = []
    try:
        with patch.object(sys, "path", [str(Path.cwd()), *sys.path]):
            for block in BLOCK.finditer(page.read_text("utf-8")):
                if block[3] == "Output":
                    assert stdout is not None, f"{page.name}: an Output block follows a block that is not run"
                    outputs.append((block, stdout))
                elif block[3] and block[3].endswith(".py"):
                    module_names.append(Path(block[3]).stem)
                example = _parse_example(block)
                stdout = example and _run_example(*example, page, namespace, cli)
    finally:
        for name in module_names:
            sys.modules.pop(name, None)
    return outputs


def _run_example(kind, example, page, namespace, cli):
    if kind == "file":
        Path(example[0]).write_text(example[1], "utf-8")
        return None
    if kind == "python":
        with redirect_stdout(io.StringIO()) as stdout:
            exec(compile(example, page.name, "exec"), namespace)  # noqa: S102
        return stdout.getvalue()
    stdout = ""
    for arguments in example:
        outcome = cli(*arguments)
        assert outcome.code == 0, outcome.err
        stdout += outcome.out
    return stdout


def _strip_lines(text):
    return "".join(f"{line.rstrip()}\n" for line in text.strip("\n").splitlines())


def is_same_output(expected, actual):
    """Allow a decimal to differ by one in its last digit, since processors round differently."""
    expected_parts, actual_parts = (_DECIMAL.split(_strip_lines(text)) for text in (expected, actual))
    return expected_parts[::2] == actual_parts[::2] and all(
        abs(Decimal(first) - Decimal(second)) <= Decimal(1).scaleb(Decimal(first).as_tuple().exponent)
        for first, second in zip(expected_parts[1::2], actual_parts[1::2], strict=True)
    )


def check_outputs(page, outputs):
    """Assert that no Output block is stale. With the environment variable UPDATE_DOCS, rewrite those that are."""
    stale_outputs = [(block, stdout) for block, stdout in outputs if not is_same_output(block[4], stdout)]
    if stale_outputs and os.environ.get("UPDATE_DOCS"):
        text = stale_outputs[0][0].string
        for block, stdout in reversed(stale_outputs):
            text = text[: block.start(4)] + _strip_lines(stdout) + text[block.end(4) :]
        page.write_text(text, "utf-8")
        return
    assert not stale_outputs, f"{page.name} is stale; run `make update-docs`.\n" + "\n".join(
        f"Documented:\n{block[4]}Actual:\n{stdout}" for block, stdout in stale_outputs
    )
