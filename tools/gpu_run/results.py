"""What a run has found so far. Each row is on the disk before the next one is waited for."""

import contextlib
import dataclasses
import json
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from benchmark.report import markdown

# A peer's failure is only noted.
Status = Literal["passed", "failed", "skipped", "noted"]
MOST_FAILURES_SHOWN = 40


@dataclass(frozen=True)
class Row:
    name: str
    status: Status
    detail: str = ""  # of a failure, the traceback, whose last line says the most
    data: Any = None


@dataclass
class Part:
    name: str
    state: str = "not run"
    seconds: float = 0
    rows: list[Row] = field(default_factory=list)
    tables: str = ""
    planned: list[str] = field(default_factory=list)  # the names of rows, where those are known

    def missing(self) -> list[str]:
        reported = {row.name for row in self.rows}
        return [name for name in self.planned if name not in reported]


class Results:
    def __init__(self, folder: Path, title: str, parts: list[Part]) -> None:
        self.folder, self.title, self.parts = folder, title, parts
        self._start = time.monotonic()
        for name in ("results.jsonl", "failures.txt", "profiles.md"):
            (folder / name).write_text("", encoding="utf-8")
        self.write_report()

    def append(self, name: str, text: str) -> None:
        with (self.folder / name).open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{text}\n")

    @contextlib.contextmanager
    def gathering(self, name: str) -> Iterator[Path]:
        """A folder whose files become one, since only a few can be fetched from some hosts."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                yield Path(folder)
            finally:
                for path in sorted(Path(folder).iterdir()):
                    self.append(name, path.read_text(encoding="utf-8", errors="replace"))

    def add(self, part: Part, row: Row) -> None:
        part.rows.append(row)
        line = {"part": part.name, "at": round(time.monotonic() - self._start, 1)}
        self.append("results.jsonl", json.dumps(line | dataclasses.asdict(row)))
        if row.status in ("failed", "noted"):
            self.append("failures.txt", f"==== {part.name}: {row.name}\n{row.detail}\n")
            print(f"{row.status.upper()} {part.name}: {row.name}: {gist(row)}", flush=True)
        self.write_report()

    @property
    def is_green(self) -> bool:
        return all(
            part.state == "finished" and all(row.status != "failed" for row in part.rows)
            for part in self.parts
        )

    def report(self) -> str:
        def summary(part: Part) -> list[str]:
            counts = Counter(row.status for row in part.rows)
            numbers = (str(counts[status]) for status in ("passed", "failed", "skipped"))
            return [part.name, part.state, f"{part.seconds:.0f}", *numbers]

        failures = [
            f"- {part.name}: `{row.name}`: {gist(row)}"
            for part in self.parts
            for row in part.rows
            if row.status == "failed"
        ]
        if more := failures[MOST_FAILURES_SHOWN:]:
            failures[MOST_FAILURES_SHOWN:] = [f"- and {len(more)} more"]
        head = "part", "state", "seconds", "passed", "failed", "skipped"
        sections = [
            f"# {'All green' if self.is_green else 'Not green'}\n\n{self.title}",
            markdown(head, map(summary, self.parts)),
            *(
                ["## Failures", "failures.txt has the tracebacks.", "\n".join(failures)]
                if failures
                else []
            ),
            *(
                f"## {part.name.capitalize()}\n\n{part.tables}"
                for part in self.parts
                if part.tables
            ),
        ]
        return "\n\n".join(sections) + "\n"

    def write_report(self) -> None:
        draft = self.folder / "report.partial"
        draft.write_text(self.report(), encoding="utf-8", errors="replace")
        draft.replace(self.folder / "report.md")


def gist(row: Row) -> str:
    return row.detail.strip().rpartition("\n")[2][:200]
