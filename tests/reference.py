"""`python -m tests.reference` writes docs/flags.md from the declarations and the aliases."""

from pathlib import Path

from wrapper.aliases import MODELS, RECIPES
from wrapper.cli.flags import build_parser

PAGE = Path(__file__).parents[1] / "docs/flags.md"
_START = """# Every flag

`dit-wrapper --help` says the same. A default stands in brackets. [The command](command.md) and [the server](server.md)
explain how the flags work together.
"""


def _flag_rows(group):
    for action in group._group_actions:
        if action.help != "==SUPPRESS==":
            value = action.metavar or (" / ".join(action.choices) if action.choices else "")
            value = f" {value}{' ...' * (action.nargs == '+')}" if value and action.nargs != 0 else ""
            yield f"| {', '.join(f'`{flag}{value}`' for flag in action.option_strings)} | {action.help} |"


def text():
    lines = [_START]
    for group in build_parser()._action_groups[2:]:
        title = group.title[0].upper() + group.title[1:]
        lines += [f"## {title}", "", "| Flag | Meaning |", "| --- | --- |", *_flag_rows(group), ""]
    for title, origin, names in (
        ("Aliases", "These are xDiT's names, with xDiT's defaults.", MODELS),
        ("Recipes", "These take few steps, with their publishers' settings.", RECIPES),
    ):
        lines += [f"## {title}", "", origin, "", "| `--model` | Hub id | Defaults |", "| --- | --- | --- |"]
        for alias, (hub_id, defaults) in names.items():
            values = ", ".join(f"{name} {value!r}" for name, value in defaults.items() if value is not None)
            lines.append(f"| `{alias}` | {hub_id} | {values} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(text())
