"""Embeds the .txt and .md files under a folder, saves the vectors, and can search them."""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer

import torch_ort.eager  # noqa: F401


def read_texts(folder: Path) -> dict[str, str]:
    """Each file's text, by its path in the folder. Says which files are skipped, and why."""
    texts = {}
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() not in (".txt", ".md") or path.is_dir():
            continue
        try:
            text = path.read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeDecodeError) as error:
            print(f"Skipped {path}: {error}", file=sys.stderr)
            continue
        if text:
            texts[str(path.relative_to(folder))] = text
        else:
            print(f"Skipped {path}: it is empty", file=sys.stderr)
    return texts


def split(text: str, tokenizer: Any, window: int) -> list[str]:
    """Overlapping passages that each fit the model's window, which would cut a longer text off."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    spans = encoded.offset_mapping
    length, overlap = window * 7 // 8, window // 8  # leaves room for special tokens and a prompt
    starts = [spans[i][0] for i in range(length - overlap, len(spans) - overlap, length - overlap)]
    ends = [spans[i][0] for i in range(length, len(spans), length - overlap)]
    return [text[start:end] for start, end in zip([0, *starts], [*ends, len(text)], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output", type=Path, default="embeddings.npz")
    parser.add_argument("--query", help="lists the five files that are nearest to this")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    arguments = parser.parse_args()
    for folder in (arguments.folder, arguments.output.parent):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    if arguments.output.suffix != ".npz":
        parser.error(f"--output must end in .npz, and {arguments.output} does not")
    texts = read_texts(arguments.folder)
    if not texts:
        parser.error(f"{arguments.folder} has no .txt or .md file with text in it")

    model = SentenceTransformer(arguments.model, device="ort")
    files, passages = [], []
    for file, text in texts.items():
        for passage in split(text, model.tokenizer, model.max_seq_length or 512):
            files.append(file)
            passages.append(passage)
    vectors = model.encode_document(passages, normalize_embeddings=True)
    np.savez(arguments.output, files=files, vectors=vectors)
    print(f"Saved {len(vectors)} vectors of {len(texts)} files in {arguments.output}")

    if arguments.query:
        scores = vectors @ model.encode_query(arguments.query, normalize_embeddings=True)
        best: dict[str, float] = {}  # a file scores as its best passage does
        for row in np.argsort(-scores):
            best.setdefault(files[row], scores[row])
        for file, score in list(best.items())[:5]:
            print(f"{score:6.3f}  {file}")


if __name__ == "__main__":
    main()
