"""The IR in docs/walkthrough.md is what the passes print. Run this module to write it again."""

import difflib
import re
from pathlib import Path

import shardir

PAGE = Path(__file__).parents[1] / "docs" / "walkthrough.md"
STAGE = re.compile(
    r"```sh\nshardir-opt \S+ -p '(?P<passes>[^']+)'[^`]*```\n\n```(?P<form>diff|mlir)\n(?P<ir>[^`]*)```"
)


def lines_of(program):
    """Without the module's own two lines and the ops' origins, and with types in short."""
    origin = r"origin = #dist.origin<\w+>"
    text = re.sub(rf" \{{{origin}\}}|, {origin}|{origin}, ", "", str(program))
    text = re.sub(r"!dist.tensor<(\w+), @m, (\[[^]]*\](, partial<[^>]*>)?)>", r"\1\2", text)
    return [line[2:] for line in text.splitlines() if line.startswith("  ")]


def changes(before, after):
    lines = difflib.unified_diff(before, after, lineterm="", n=0)
    return [line for line in lines if not line.startswith(("---", "+++", "@@"))]


def render():
    page = PAGE.read_text()
    program = shardir.Program.parse(re.search(r"```mlir\n([^`]*)```", page)[1])

    def run(stage):
        before = lines_of(program)
        shardir.PassManager.parse(stage["passes"]).run(program)
        after = lines_of(program)
        shown = changes(before, after) if stage["form"] == "diff" else after
        assert shown, f"{stage['passes']} changes nothing"
        return stage[0][: stage.start("ir") - stage.start()] + "\n".join([*shown, "```"])

    rendered, count = STAGE.subn(run, page)
    assert count == page.count("```sh")
    return rendered


def test_the_page_is_current():
    assert PAGE.read_text() == render(), "run: python -m tests.test_walkthrough"


if __name__ == "__main__":
    PAGE.write_text(render())
