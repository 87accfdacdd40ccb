"""Turns outcomes into a summary, and into docs/operators.md."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from opinfo.expectations import KNOWN_CPU_FAILURES, KNOWN_FAILURES

from op_suite.outcome import Outcome

INTRODUCTION = """\
# Operators

Nearly every PyTorch op works on the device. Most are **lowered**: they join the graph, and fuse
with their neighbours. The rest are [**fallbacks**](device.md#fallbacks), which PyTorch's own kernel
computes. To see which ops fall back in your program, read `torch_ort.stats()["fallbacks"]`. To look
one up, search this page for its name.

`tools/opsuite` writes this page. It [compares](testing.md#the-op-suite) the `cpu` executor with
PyTorch's CPU on each entry of PyTorch {version}'s OpInfo database, which is one op with its sample
inputs. An entry counts as lowered if no sample fell back, in any form of the op, and as failing if
any result or error differs from the CPU's.
"""


def verdict(outcomes: Sequence[Outcome]) -> str:
    if all(outcome.status == "skipped" for outcome in outcomes):
        return "skipped"
    if any(outcome.status in ("failed", "known failure") for outcome in outcomes):
        return "failing"
    return "fallback" if fallbacks_of(outcomes) else "lowered"


def fallbacks_of(outcomes: Iterable[Outcome]) -> list[str]:
    # A bad call goes to PyTorch's kernel on purpose, for its error message.
    ran = (outcome for outcome in outcomes if outcome.case.kind != "errors")
    return sorted({op.removeprefix("aten::") for outcome in ran for op in outcome.fallbacks})


def by_column(outcomes: Iterable[Outcome]) -> dict[str, dict[str, list[Outcome]]]:
    """For each dtype, and for gradients, the outcomes of each entry."""
    columns: dict[str, dict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        case = outcome.case
        columns["gradients" if case.kind == "gradients" else case.dtype][case.entry].append(outcome)
    return {name: columns[name] for name in sorted(columns, key=lambda c: (c != "float32", c))}


def summary(outcomes: Sequence[Outcome]) -> str:
    lines = ["| | entries | lowered | fallback | failing | pass |", "| --- " * 6 + "|"]
    for name, entries in by_column(outcomes).items():
        verdicts = [verdict(each) for each in entries.values()]
        counts = [verdicts.count(word) for word in ("lowered", "fallback", "failing")]
        share = 1 - counts[2] / max(sum(counts), 1)
        lines.append(f"| {name} | {sum(counts)} | {' | '.join(map(str, counts))} | {share:.1%} |")
    return "\n".join(lines)


def paragraph(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in names), 100, break_on_hyphens=False)


def page(outcomes: Sequence[Outcome]) -> str:
    columns = by_column(outcomes)
    entries = {name: columns["float32"][name] for name in sorted(columns["float32"])}
    gradients = {name: columns["gradients"][name] for name in sorted(columns["gradients"])}

    def having(word: str) -> list[str]:
        return [name for name, each in entries.items() if verdict(each) == word]

    failures = [
        f"| `{known.entry}` | {known.tests} | {known.dtypes or 'all'} | {known.cause} |"
        for known in KNOWN_FAILURES + KNOWN_CPU_FAILURES
    ]
    fallbacks = [
        f"| `{name}` | {', '.join(fallbacks_of(entries[name]))} |" for name in having("fallback")
    ]
    lowered = having("lowered")
    sections = [
        INTRODUCTION.format(version=torch.__version__.split("+")[0]) + "\n" + summary(outcomes),
        "## Failing",
        "\n".join(["| entry | tests | dtypes | cause |", "| --- " * 4 + "|", *failures]),
        "## Fallback in float32",
        "\n".join(["| entry | the ops that fell back |", "| --- | --- |", *fallbacks]),
        "## Lowered in float32",
        paragraph(lowered),
        "Of those, these fall back for a gradient:",
        paragraph(name for name in lowered if fallbacks_of(gradients.get(name, []))),
        "## Judged against float64",
        "In float32, some result or gradient of these is outside PyTorch's default tolerance of "
        "the CPU's,\nbut about as close to the float64 result as the CPU's is:",
        paragraph(
            name
            for name, each in entries.items()
            if any(outcome.used_float64 for outcome in each + gradients.get(name, []))
        ),
        "## Not run",
        "PyTorch runs these only on CUDA, or not at all:",
        paragraph(having("skipped")),
    ]
    return "\n\n".join(sections) + "\n"
