"""Print the tables of docs/findings.md from the catalogue."""

from peft_materialize.common.findings.catalogue import SUBJECTS

SEVERITIES = ("wrong", "doubt", "note")

for subject, kinds in SUBJECTS.items():
    print(f"\n## {subject}\n\n| Code | Severity | Meaning |\n|---|---|---|")
    for code, kind in sorted(kinds.items(), key=lambda item: SEVERITIES.index(item[1].severity)):
        print(f"| `{code}` | {kind.severity} | {kind.meaning} |")
