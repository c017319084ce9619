"""Print the tables of docs/findings.md from the catalogue."""

from peft_materialize.common.findings.catalogue import SUBJECTS

for subject, kinds in SUBJECTS.items():
    print(f"\n## {subject}\n\n| Code | Severity | Meaning |\n|---|---|---|")
    for code, kind in kinds.items():
        print(f"| `{code}` | {kind.severity} | {kind.meaning} |")
