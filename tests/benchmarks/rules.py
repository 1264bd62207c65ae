"""Time and peak memory of `mine-rules` on the mushroom table, beside a plain script. Nothing else should be running.

    python -m tests.benchmarks.rules [--no-script]

The script needs about 13 GB of memory and two minutes. Times are those of whole commands, printing included.
"""

import argparse
import csv
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.accuracy import DATA
from tests.benchmarks.speed import HSITOOL, run

# What a researcher would write without hsitool. Frozen: never tune it, and never slow it.
SCRIPT = """
import sys
import pandas as pd
from mlxtend.frequent_patterns import apriori, association_rules
items = pd.get_dummies(pd.read_csv(sys.argv[1], dtype=str, na_values="?"), prefix_sep="=")
itemsets = apriori(items, min_support=float(sys.argv[2]), use_colnames=True)
rules = association_rules(itemsets, len(items), metric="confidence", min_threshold=float(sys.argv[3]))
rules = rules[rules.consequents.map(len) == 1]
for side in ("antecedent", "consequent"):
    rules[side] = rules[side + "s"].map(" & ".join)
rules[["antecedent", "consequent", "support", "confidence", "lift"]].to_csv(sys.stdout, index=False)
"""
TURNS = 3


def rules_in(text):
    return {(frozenset(row["antecedent"].split(" & ")), row["consequent"]) for row in csv.DictReader(text.splitlines())}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-script", action="store_true", help="time only hsitool")
    parser.add_argument("--table", default="mushroom", help="or breast.cancer, to check that the benchmark runs")
    arguments = parser.parse_args()
    table, support, confidence = DATA / f"tables/{arguments.table}.csv", 0.2, 0.9
    command = [*HSITOOL, "mine-rules", table, "--min-support", support, "--min-confidence", confidence]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for label, flags, parse in (("JSON", ["--json"], json.loads), ("CSV", [], rules_in)):
            turns = [run(folder, [*command, *flags]) for _ in range(TURNS)]
            (seconds, peak), ours = np.median([turn[:2] for turn in turns], axis=0), parse(turns[-1][2])
            print(f"{label:7}{seconds:7.2f} s {peak:6.0f} MB {len(ours):,} rules", flush=True)
        if not arguments.no_script:
            slow, peak, text = run(folder, [sys.executable, "-c", SCRIPT, table, support, confidence])
            theirs = rules_in(text)
            print(f"script {slow:7.2f} s {peak:6.0f} MB {len(theirs):,} rules; {slow / seconds:.1f}× the time for CSV")
            print(f"{len(ours - theirs)} rules are only hsitool's, and {len(theirs - ours)} only the script's")


if __name__ == "__main__":
    main()
