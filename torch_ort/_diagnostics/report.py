"""Writes the text that `python -m torch_ort run` prints."""

import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from torch_ort._diagnostics.profile import Kind, Phase, Profile, Row

TALLY_HEADINGS = {"fallback": "Fallbacks", "new plan": "New plans", "cut": "Cuts"}
REMAINDER = "Python and PyTorch, including imports and torch.compile's tracing"
KIND_NOTES = {Kind.COPY: "copy", Kind.FALLBACK: "fallback", Kind.WHOLE_GRAPH: "a whole graph"}
MOST_OPS_OF_A_LINE = 3
MOST_FUSED_NAMES = 3
MOST_COPIES = 3
LONGEST_CODE = 60


def _duration(seconds: float) -> str:
    if round(seconds, 3) >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{1 if seconds >= 0.01 else 2}f} ms"


def _size(count: int) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def _share(seconds: float, whole: float) -> str:
    return f"{_duration(seconds):>10} {seconds / whole if whole else 0:4.0%}"


def _seconds(rows: Iterable[Row]) -> float:
    return sum(row.seconds for row in rows)


def _short_path(line: str) -> str:
    """Without the folder of installed packages, or the current one."""
    return re.sub(r".*/(site|dist)-packages/", "", line).removeprefix(f"{Path.cwd()}/")


def _with_code(line: str) -> str:
    file, _, number = line.rpartition(":")
    if not number.isdigit():
        return line or "an unknown line"
    code = linecache.getline(file, int(number)).strip()
    code = code if len(code) <= LONGEST_CODE else f"{code[: LONGEST_CODE - 3]}..."
    return f"{_short_path(line)}  {code}".rstrip()


def _name(op: str) -> str:
    return op.replace("aten::", "").replace("torch_ort::", "")


def _describe(row: Row) -> str:
    """Such as `mm [64, 8] [8, 32]: backward, 12 kernels, 85 GFLOP/s`."""
    notes = ["backward"] * row.is_backward
    if row.kind in KIND_NOTES:
        notes.append(KIND_NOTES[row.kind])
    unit = "kernel" if row.kind in (Kind.COMPUTE, Kind.COPY) else "call"
    notes.append(f"{row.calls} {unit}{'s' * (row.calls != 1)}")
    if row.flops and row.seconds:
        rate = row.flops / row.seconds / 1e9
        notes.append(f"{rate:.{0 if rate >= 10 else 2}f} GFLOP/s")
    if row.copied_bytes:
        notes.append(f"{_size(row.copied_bytes)} copied")
    if row.fused:
        more = ["..."] * (len(row.fused) > MOST_FUSED_NAMES)
        notes.append(f"fused with {', '.join([*map(_name, row.fused[:MOST_FUSED_NAMES]), *more])}")
    return f"{' '.join([_name(row.op), *map(str, row.shapes)])}: {', '.join(notes)}"


def _phases(profile: Profile) -> Iterator[str]:
    phases = {phase.value: seconds for phase, seconds in profile.phases.items()}
    own = phases.pop(Phase.PROFILING.value)
    # The threads' times add up, so they can exceed the clock's.
    phases[REMAINDER] = max(profile.seconds - own - sum(phases.values()), 0.0)
    whole = sum(phases.values())
    yield (
        f"Time: {_duration(whole)}, not counting {_duration(profile.seconds_before)} before the "
        f"first op and {_duration(own)} of profiling"
    )
    for name, seconds in sorted(phases.items(), key=lambda phase: -phase[1]):
        if seconds:
            yield f"{_share(seconds, whole)}  {name}"


def _slowest_lines(rows: Sequence[Row], most_lines: int) -> Iterator[str]:
    by_line: dict[str, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: -row.seconds):
        by_line[row.line].append(row)
    lines = sorted(by_line.values(), key=lambda own: -_seconds(own))
    whole = _seconds(rows)
    yield f"Slowest lines, of {_duration(whole)} in kernels, fallbacks and copies:"
    for own in lines[:most_lines]:
        yield f"{_share(_seconds(own), whole)}  {_with_code(own[0].line)}"
        for row in own[:MOST_OPS_OF_A_LINE]:
            yield f"{_duration(row.seconds):>27}  {_describe(row)}"
        if rest := own[MOST_OPS_OF_A_LINE:]:
            yield f"{_duration(_seconds(rest)):>27}  {len(rest)} more"
    if others := lines[most_lines:]:
        yield f"{_share(sum(map(_seconds, others)), whole)}  {len(others)} more"
    if any(row.fused for own in lines[:most_lines] for row in own[:MOST_OPS_OF_A_LINE]):
        yield "The time of fused ops, which may be on other lines, counts for the costliest one."


def _hidden_copies(rows: Sequence[Row]) -> Iterator[str]:
    copies = [row for row in rows if row.copied_bytes and row.kind != Kind.TRANSFER]
    alone = _seconds(row for row in copies if row.kind == Kind.COPY)
    total = _size(sum(row.copied_bytes for row in copies))
    yield f"Hidden copies: {total}, with {_duration(alone)} in kernels that only copy"
    sizes: dict[tuple[str, str], int] = defaultdict(int)
    for row in copies:
        sizes[row.line, _name(row.op) + " (backward)" * row.is_backward] += row.copied_bytes
    for (line, op), size in sorted(sizes.items(), key=lambda item: -item[1])[:MOST_COPIES]:
        yield f"{_size(size):>10}  {_short_path(line) or 'an unknown line'}: {op}"


def describe_profile(profile: Profile, most_lines: int) -> str:
    if not profile.seconds:
        return 'Time: nothing ran on the "ort" device or through its torch.compile backend'
    sections = [_phases(profile)]
    if profile.rows:
        sections.append(_slowest_lines(profile.rows, most_lines))
    if any(row.copied_bytes for row in profile.rows if row.kind != Kind.TRANSFER):
        sections.append(_hidden_copies(profile.rows))
    return "\n\n".join("\n".join(section) for section in sections)


def describe_tally(tally: Sequence[tuple[str, str, str, int]], most_lines: int) -> str:
    """Each entry is a kind of event, its line, its cause and its count."""
    text = []
    for kind, heading in TALLY_HEADINGS.items():
        entries = sorted((each[1:] for each in tally if each[0] == kind), key=lambda x: -x[-1])
        text.append(f"{heading}: {sum(count for *_, count in entries)}")
        for line, cause, count in entries[:most_lines]:
            text.append(f"{count:8}  {_short_path(line)}: {cause}")
        if rest := entries[most_lines:]:
            text.append(f"{sum(count for *_, count in rest):8}  of {len(rest)} more kinds")
    return "\n".join(text)
