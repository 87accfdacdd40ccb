"""The tables of docs/testing.md."""

from collections import Counter
from collections.abc import Sequence

from upstream.expectations import cause_of
from upstream.running import Outcome


def _row(name: str, outcomes: Sequence[Outcome]) -> str:
    counts = Counter(each.status for each in outcomes)
    passed, failed = counts["passed"], counts["failed"]
    share = f"{passed / (passed + failed):.1%}" if passed + failed else ""
    rest = counts["skipped"], counts["fails on the CPU too"]
    return f"| {name} | {passed:,} | {failed:,} | {share} | {rest[0]:,} | {rest[1]:,} |"


def tables(outcomes: Sequence[Outcome]) -> str:
    lines = [
        "| file | passed | failed | share passed | skipped | fail on the CPU too |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for file in sorted({each.test.file for each in outcomes}):
        lines.append(_row(file, [each for each in outcomes if each.test.file == file]))
    lines += [_row("**all**", outcomes), "", "| failures | cause |", "| --- | --- |"]
    causes = Counter(cause_of(str(each.test)) for each in outcomes if each.status == "failed")
    lines += [f"| {count} | {cause or 'Not listed.'} |" for cause, count in causes.most_common()]
    return "\n".join(lines)
