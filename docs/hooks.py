"""MkDocs hooks: generate each command's options, resolve an alias, and unlink files that are outside the site."""

import re
from typing import Any

import typer

from misclick.cli.app import app

_COMMAND_HEADING = re.compile(r"^### `misclick ([\w -]+)`$", re.MULTILINE)
_REPOSITORY_LINK = re.compile(r"\[([^\]]+)\]\(\.\./[^)]+\)")
_READ_DIRECTIVE = """::: misclick.records.readers.loading.load_cells
    options: {heading: read, toc_label: read}
"""
"""`misclick.read` is an alias, and has no docstring of its own."""


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri == "commands.md":
        markdown = _COMMAND_HEADING.sub(lambda match: f"{match[0]}\n\n{_format_help(match[1])}", markdown)
    markdown = markdown.replace("::: misclick.read\n", _READ_DIRECTIVE)
    return _REPOSITORY_LINK.sub(r"\1", markdown)


def on_page_content(html: str, **_: Any) -> str:
    """Show the public name in the signature of `misclick.read`."""
    return html.replace('<span class="nf">load_cells</span>', '<span class="nf">read</span>')


def _format_help(name: str) -> str:
    """Return the command's `--help` text as a code block."""
    command: Any = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    context = command.context_class(command, info_name=f"misclick {name}", terminal_width=90)
    return f"```text\n{command.get_help(context)}\n```"
