"""Gets PyTorch's test files, which its wheel lacks, from Debian's source package."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path(__file__).parents[2] / "build/upstream"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
RELEASE = "trixie"  # which has PyTorch 2.6.0


def _mirror() -> str | None:
    """The Debian mirror that this machine installs from."""
    if not KEYRING.exists():
        return None
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(SITE) $(RELEASE)"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    sites = (line.split() for line in lines)
    return next((site for site, release in sites if "debian" in site and "-" not in release), None)


def _download(mirror: str, folder: Path) -> Path:
    """apt is given lists and a cache of its own, so the machine's stay as they are."""
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "sources.list").write_text(f"deb-src [signed-by={KEYRING}] {mirror} {RELEASE} main\n")
    places = {
        "Dir::Etc::SourceList": folder / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": folder / "lists",
        "Dir::Cache": folder,
    }
    apt = ["apt-get", "-qq", *(f"--option={name}={place}" for name, place in places.items())]
    for command in (["update"], ["source", "--download-only", "pytorch"]):
        subprocess.run([*apt, *command], cwd=folder, check=True, stdout=sys.stderr)
    return next(folder.glob("pytorch_*.orig.tar.*"))


def checkout() -> Path:
    if not CACHE.exists():
        mirror = _mirror()
        if mirror is None:
            sys.exit("tools/upstream-tests: there is no Debian mirror here, so pass --source")
        with tempfile.TemporaryDirectory(dir=CACHE.parent) as name:
            folder = Path(name)
            shutil.unpack_archive(_download(mirror, folder), folder / "unpacked")
            (folder / "kept").mkdir()
            next(folder.glob("unpacked/*/test")).rename(folder / "kept/test")
            (folder / "kept").rename(CACHE)
    return CACHE
