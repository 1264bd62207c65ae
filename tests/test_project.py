"""The demo runs, the man pages are current, and imports point one way."""

import ast
import json
import runpy
from pathlib import Path

from tests.scenes import ROOT, shell

LAYERS = ["cli", "reports", "steps", "learning", "models", "formats", "stores", "algorithms"]


def test_the_demo_leaves_scores_and_pictures():
    result = shell(f"bash '{ROOT}/examples/demo.sh' demo --epochs 2")
    assert result.returncode == 0 and "simulated" in result.stdout
    scores = json.loads(Path("demo/scores.json").read_text())
    assert scores["overall_accuracy"] > 0.8 and scores["leakage"]["overlap"] == 0
    assert len(list(Path("demo/pictures").glob("*-errors.*.png"))) == 2 * len(scores["subjects"])


def test_man_pages_are_current():
    expected = runpy.run_path(str(ROOT / "man/generate.py"))["pages"]()
    assert {path.name: path.read_text("utf-8") for path in ROOT.glob("man/*.1")} == expected, "run `make man`"
    assert r"\-\-split\-mask" in expected["hsitool-patchify.1"]


def test_imports_point_one_way():
    for level, layer in enumerate(LAYERS):
        forbidden = tuple(f"hsitool.{above}" for above in LAYERS[:level])
        forbidden += () if layer in ("learning", "models") else ("torch",)
        for path in (ROOT / "hsitool" / layer).glob("*.py"):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    names = [getattr(node, "module", None) or alias.name for alias in node.names]
                    assert not [name for name in names if name.startswith(forbidden)], path
