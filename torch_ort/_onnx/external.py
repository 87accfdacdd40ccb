"""Finds the file that a tensor's external data is in, and refuses a location that escapes."""

import filecmp
import os
from pathlib import Path


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve() raises RuntimeError for a loop of links


class Folders:
    """The folder of a model's path and, if that path is a link, the folder of its target.

    As in ONNX Runtime, data must lie in one of the two once its own links are resolved. Hugging
    Face's cache needs the second: its model and its data are links into one folder of blobs.
    """

    def __init__(self, path: Path) -> None:
        self._given, self.model = _resolved(path.parent) / path.name, _resolved(path)
        self._found: dict[str, Path] = {}

    def find(self, location: str) -> Path:
        if location not in self._found:
            self._found[location] = self._search(location)
        return self._found[location]

    def _search(self, location: str) -> Path:
        # A save through a link puts the data beside the link's target.
        folders = self.model.parent, self._given.parent
        paths = [_resolved(folder / location) for folder in folders]
        inside = [x for x in paths if any(folder in x.parents for folder in folders)]
        files = [x for x in dict.fromkeys(inside) if x.is_file()]
        if Path(location).is_absolute() or (not files and inside != paths):
            raise ValueError(
                f"it is at '{location}', an absolute path or outside the model's folder"
            )
        if not files:
            raise ValueError(f"there is no file '{location}' in the model's folder")
        is_the_targets = self._given.name != self.model.name and location.startswith(
            self.model.name
        )
        if len(files) > 1 and not is_the_targets and not filecmp.cmp(files[0], files[1], False):
            raise ValueError(
                f"the model is a link, and '{location}' could be '{files[0]}' or '{files[1]}', "
                "which differ; remove the one that is not the model's"
            )
        return files[0]
