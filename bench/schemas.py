"""Compiles a folder of JSON Schemas, draws random replies under them, and validates those.

    python bench/schemas.py FOLDER --tokenizer MODEL [--sample N] [--replies N] [--build build]

FOLDER is searched for *.json, such as `data` of guidance-ai/jsonschemabench. A file may also hold
a `schema` and `tests`, as in that repository's `maskbench/data`: the masks are then timed on the
tests' values too, and none of the invalid ones may get through. Times are of the CPU, with each
schema's cache empty at first. The command fails if a reply is invalid or runs into a dead end.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import jsonschema

Case = tuple[Any, list[Any]]  # A schema and its tests.
Result = dict[str, Any]  # A line of draw_replies.


def multiple_of(validator: Any, divisor: float, value: Any, _: Any) -> Iterator[Exception]:
    """The package divides floats, and so says that 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {divisor}")


def find_fault(schema: Any, text: str) -> Any:
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    if "$schema" not in schema and not kind(kind.META_SCHEMA).is_valid(schema):
        kind = jsonschema.Draft4Validator
    kind = jsonschema.validators.extend(kind, {"multipleOf": multiple_of})
    # Unless it has more packages, its "time" is draft 3's, which has no zone.
    formats = jsonschema.FormatChecker(set(jsonschema.FormatChecker.checkers) - {"time"})
    return next(kind(schema, format_checker=formats).iter_errors(json.loads(text)), None)


def read_case(path: Path) -> Case:
    content = json.loads(path.read_text())
    has_tests = "schema" in content and "tests" in content
    return (content["schema"], content["tests"]) if has_tests else (content, [])


def run(cases: list[Case], options: argparse.Namespace) -> Iterator[Result]:
    lines = []
    for schema, tests in cases:
        lines.append(json.dumps(schema))
        lines += ("=" + json.dumps(test["data"], ensure_ascii=False) for test in tests)
    tool = options.build / "draw_replies"
    command = tool, options.tokenizer, str(options.replies), str(options.max_tokens)
    output = subprocess.check_output(command, input="\n".join([*lines, ""]).encode())
    return (json.loads(line.decode(errors="replace")) for line in output.splitlines())


def check_replies(path: Path, schema: Any, result: Result, counts: Counter[str]) -> None:
    if result["error"]:
        print(f"{path}: {result['error']}")
        counts["faults"] += 1
        return
    for text in result["replies"]:
        try:
            fault = find_fault(schema, text)
        except (re.error, AttributeError, jsonschema.exceptions.UnknownType):
            counts["replies that the validator cannot judge"] += 1
            continue
        counts["finished replies"] += 1
        if fault:
            print(f"{path}: {text[:200]!r}: {fault.message[-200:]}")
            counts["faults"] += 1


def report_times(name: str, results: list[Result]) -> None:
    if tokens := sum(result["tokens"] for result in results):
        mean = sum(result["total_ms"] for result in results) / tokens
        means = sorted(r["total_ms"] / r["tokens"] for r in results if r["tokens"])
        worst = max(result["worst_ms"] for result in results)
        print(
            f"{name}: {tokens} tokens, {mean:.4f} ms each; 99% of the means are under "
            f"{means[len(means) * 99 // 100]:.4f} ms; the slowest token took {worst:.2f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--sample", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replies", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=500)
    parser.add_argument("--build", type=Path, default=Path("build"))
    options = parser.parse_args()
    paths = sorted(options.folder.rglob("*.json"))
    paths = random.Random(options.seed).sample(paths, options.sample or len(paths))
    cases = list(map(read_case, paths))
    results = run(cases, options)
    counts, causes, drawn, followed = Counter[str](), Counter[str](), [], []
    for path, (schema, tests) in zip(paths, cases, strict=True):
        result, outcomes = next(results), [next(results) for _ in tests]
        if not result["accepted"]:
            causes[re.sub(r"^\S*\.|^schema| is [^;]*(?=;)", "", result["error"]).strip()] += 1
            continue
        drawn.append(result)
        check_replies(path, schema, result, counts)
        for test, outcome in zip(tests, outcomes, strict=True):
            followed.append(outcome)
            counts["valid values"] += test["valid"]
            counts["valid values that can be written"] += test["valid"] and outcome["fits"]
            if outcome["fits"] and not test["valid"]:
                print(f"{path}: an invalid value fits: {json.dumps(test['data'])[:200]}")
                counts["faults"] += 1
    print(f"accepted: {len(drawn)} of {len(paths)}, {len(drawn) / len(paths):.1%}")
    for cause, count in causes.most_common(12):
        print(f"{count:6} {cause}")
    times = sorted(result["compile_ms"] for result in drawn)
    print(
        f"compiling: median {times[len(times) // 2]:.2f} ms, "
        f"99% under {times[len(times) * 99 // 100]:.0f} ms, slowest {times[-1]:.0f} ms"
    )
    report_times("random replies", drawn)
    report_times("the tests' values", followed)
    print(dict(counts))
    sys.exit(counts["faults"] > 0)


if __name__ == "__main__":
    main()
