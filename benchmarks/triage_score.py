"""Scores triage on a folder of logs with known answers.

    python -m benchmarks.triage_score FOLDER [--mangled | --exports] [--advice]

FOLDER/labels.json is a list with one object for each log:

    file                 its name
    exception            the root cause's class without its module, or a signal such as SIGSEGV, or
                         SystemExit for a refused command line; null when the text holds no cause
    also_accept          other classes that are as right (optional)
    class_not_in_text    true if only the message is to be scored (optional)
    message_contains     words from that exception's own message
    version              vLLM's, if the text states it
    case                 the id of the shipped case that this surely is, if any
    finding              crash, hang, failed-requests or null (optional). For failed-requests,
                         `exception` is the error behind them.
    advice_contains_any  words, such as a flag, of which a useful next step holds at least one (optional)
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.triage.answer import TriageAnswer
from pytest_vllm_repro.triage.inputs import read_logs
from tests.logs.exporting import EXPORTS
from tests.logs.mangling import MANGLES

ANSWERS = ("cause", "finding", "version", "case", "no false match", "advice")
REFUSED = {"cause": None, "survived": None, "finding": None, "version": None, "cases": []}


def is_the_cause(cause, label):
    if label["exception"] is None or cause is None:
        return label["exception"] is None and cause is None
    classes = [label["exception"], *label.get("also_accept", [])]
    class_is_right = label.get("class_not_in_text") or cause["exception"] in classes
    return class_is_right and label["message_contains"] in " ".join(cause["message"].split())


def marks(report, label):
    """By answer: whether it is right, and what triage said."""
    cause = report["cause"] or (report["survived"] if label.get("finding") == "failed-requests" else None)
    cases = [label["case"]] if label.get("case") else []
    found = {
        "cause": (is_the_cause(cause, label), cause and f"{cause['exception']}: {cause['message'][:120]}"),
        "version": (report["version"] == label.get("version"), report["version"]),
        "case": (report["cases"] == cases, report["cases"]),
        "no false match": (set(report["cases"]) <= set(cases), report["cases"]),
    }
    if "finding" in label:
        found["finding"] = (report["finding"] == label["finding"], report["finding"])
    if wanted := label.get("advice_contains_any"):
        advice = plain(report["advice"])
        found["advice"] = (any(plain(words) in advice for words in wanted), report["advice"])
    return found


def plain(text):
    return text.lower().replace("_", "-")


def report_on(path):
    try:
        return TriageAnswer(read_logs(str(path))).to_json()
    except BadInput as error:
        return REFUSED | {"advice": str(error)}


def reports(path, forms):
    """`forms` are functions of the log's text, by name."""
    if not forms:
        yield "as it is", report_on(path)
    for name, form in forms.items():
        with tempfile.NamedTemporaryFile() as file:
            changed = form(path.read_bytes().decode(errors="replace"))
            file.write(changed if isinstance(changed, bytes) else changed.encode())
            file.flush()
            yield name, report_on(file.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mangled", action="store_true", help="score every log after each mangle instead")
    parser.add_argument("--exports", action="store_true", help="score every log as each export instead")
    parser.add_argument("--advice", action="store_true", help="print every next step, to judge it by hand")
    arguments = parser.parse_args()
    if not (arguments.folder / "labels.json").is_file():
        parser.error(f"{arguments.folder} has no labels.json")
    exports = {
        name: lambda text, export=export: export(text.splitlines()) for name, export in EXPORTS.items()
    }
    forms = MANGLES if arguments.mangled else exports if arguments.exports else {}
    right, total = Counter(), Counter()
    for label in json.loads((arguments.folder / "labels.json").read_bytes()):
        for form, report in reports(arguments.folder / label["file"], forms):
            found = marks(report, label)
            total.update(found.keys())
            right.update(answer for answer, (is_right, _) in found.items() if is_right)
            if wrong := {answer: said for answer, (is_right, said) in found.items() if not is_right}:
                print(f"WRONG {label['file']} ({form}): {wrong}")
            if arguments.advice:
                print(f"{label['file']}: {report['advice']}")
    for answer in filter(total.get, ANSWERS):
        print(f"{answer}: {right[answer]} of {total[answer]}")
    return int(right != total)


if __name__ == "__main__":
    sys.exit(main())
