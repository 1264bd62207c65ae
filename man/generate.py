"""Write the man pages from the commands' own help. Usage: python man/generate.py FOLDER"""

import inspect
import sys
from pathlib import Path
from typing import Any

import typer

from hsitool.cli import app


def escape(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("µ", r"\[mc]")
    return "\n".join(rf"\&{line}" if line.startswith((".", "'")) else line for line in text.splitlines())


def entry(term: str, text: str) -> str:
    return f".TP\n\\fB{escape(term)}\\fR\n{escape(text)}"


def describe(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return entry(parameter.metavar, parameter.help)
    term = ", ".join(parameter.opts) + ("" if parameter.is_flag else f" {parameter.metavar or ''}".rstrip())
    default = "" if parameter.default is None or parameter.is_flag else f" Default: {parameter.default}."
    return entry(term, parameter.help + default + (f" Also read from {parameter.envvar}." if parameter.envvar else ""))


def page(name: str, command: Any) -> str:
    summary, *paragraphs, examples = inspect.cleandoc(command.help).split("\n\n")
    commands = getattr(command, "commands", {})
    arguments = [item.metavar for item in command.params if item.param_type_name == "argument"] or ["COMMAND"] * bool(
        commands
    )
    sections = {
        "NAME": [rf"{escape(name.replace(' ', '-'))} \- {escape(summary)}"],
        "SYNOPSIS": [escape(" ".join([name, "[OPTIONS]", *arguments]))],
        "DESCRIPTION": ["\n.PP\n".join(map(escape, paragraphs or [summary]))],
        "OPTIONS": [describe(parameter) for parameter in command.params],
        "COMMANDS": [entry(f"hsitool-{key}(1)", item.help.partition("\n")[0]) for key, item in commands.items()],
        "EXAMPLES": [".nf", escape("\n".join(examples.splitlines()[2:])), ".fi"],
        "EXIT STATUS": ["0 on success, 1 for bad input, 2 for bad usage."],
    }
    body = (line for title, lines in sections.items() if lines for line in (f".SH {title}", *lines))
    return "\n".join([f'.TH {name.replace(" ", "-").upper()} 1 "" hsitool', *body, ""])


def pages() -> dict[str, str]:
    root: Any = typer.main.get_command(app)
    commands = {"hsitool": root} | {f"hsitool {name}": command for name, command in root.commands.items()}
    return {f"{name.replace(' ', '-')}.1": page(name, command) for name, command in commands.items()}


if __name__ == "__main__":
    for file_name, text in pages().items():
        Path(sys.argv[1], file_name).write_text(text, encoding="utf-8")
