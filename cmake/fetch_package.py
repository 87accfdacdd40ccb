"""Unpacks one conda-forge package into a folder, without conda and without its dependencies."""

import asyncio
import sys
from pathlib import Path

import rattler


async def fetch(spec: str, folder: Path) -> None:
    platforms = [rattler.Platform.current()]
    gateway = rattler.Gateway(folder / "index")
    (records,) = await gateway.query(["conda-forge"], platforms, [spec], recursive=False)
    if not records:
        sys.exit(f"conda-forge has no '{spec}' for {platforms[0]}")
    newest = max(records, key=lambda record: record.build_number)
    await rattler.install([newest], folder, cache_dir=folder / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(sys.argv[1], Path(sys.argv[2])))
