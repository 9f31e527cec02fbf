"""Exports a tiny random model of each causal kind in transformers, and compares the two.

    python tests/python/export_survey.py [--write] [--verbose] [KIND...]

It prints a line for each kind, and exits with 1 if an exported model is wrong or fails."""

import argparse
import collections
import gc
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "python"))
os.environ.setdefault("FATA_BUILD", str(ROOT / "build"))
os.environ["HF_HUB_OFFLINE"] = "1"

import fata  # noqa: E402
import transformers  # noqa: E402
from export_cases import MOST_ERROR, error_ratio, own_logits, some_tokens, tiny_model  # noqa: E402
from fata_cli import Fata, random_model  # noqa: E402
from libfata import Library  # noqa: E402
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

BUILD = Path(os.environ["FATA_BUILD"])
PAGE = ROOT / "docs/adding-a-model.md"
EXPORTED, BUILT_IN = "**Exported**", "Exported, and also built in"
UNBUILT, FAILED = "Not tried: the script makes no tiny model of it", "**Wrong, or failed**"
# A refusal's row is the first whose pattern its message has.
REFUSALS = {
    "recurrent state|cache of its own": "Refused: recurrent state",
    "update_indexer": "Refused: attention over chosen positions",
    "logits differ": "Refused by the check",
    "no such operator": "Refused: an operator is missing",
    "depends on|tolist": "Refused: Python code or a shape depends on values",
    "": "Refused for another reason",
}


def outcome(kind, folder, verbose):
    """The kind's row of the table, and its error's ratio or a message."""
    row = UNBUILT
    try:
        model = tiny_model(kind)
        own_logits(model, some_tokens(4))
        row = FAILED
        ratio = error_ratio(Library(BUILD), model, folder)
    except Exception as error:
        if verbose:
            traceback.print_exc()
        if isinstance(error, fata.FataError):
            row = next(row for pattern, row in REFUSALS.items() if re.search(pattern, str(error)))
        return row, repr(error)
    return EXPORTED if ratio <= MOST_ERROR else FAILED, f"{ratio:.2f}"


def built_in_families(folder):
    refusal = Fata(BUILD)("compile", random_model(folder, {"model_type": "none"}), status=1)
    return refusal.stderr.partition("Fata supports ")[2].strip().split(", ")


def write_table(rows):
    lines = [f"| In transformers {transformers.__version__} | Count | Kinds |", "|---|---|---|"]
    for row in EXPORTED, BUILT_IN, FAILED, *REFUSALS.values(), UNBUILT:
        lines.append(f"| {row} | {len(rows[row])} | {', '.join(rows[row])} |")
    table = "\n".join(lines) + "\n"
    PAGE.write_text(re.sub(r"\| In transformers .*\n(\|.*\n)*", table, PAGE.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kinds", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", action="store_true", help=f"put the table in {PAGE.name}")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gc.freeze()
    rows = collections.defaultdict(list)
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as folder:
            row, detail = outcome(kind, Path(folder), args.verbose)
            row = BUILT_IN if row == EXPORTED and kind in built_in_families(Path(folder)) else row
        print(f"{kind}: {row.strip('*')}: {detail}", flush=True)
        rows[row].append(f"{kind} {detail}" if row in (EXPORTED, BUILT_IN) else kind)
    if args.write:
        write_table(rows)
    return bool(rows[FAILED])


if __name__ == "__main__":
    sys.exit(main())
