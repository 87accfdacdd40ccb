"""Each script in examples/ runs as it does from the command line, on a small model."""

import io
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from embed_folder import split
from finetune_lora import PAIRS, UNSEEN
from sentence_transformers import SentenceTransformer
from support import count
from torch.testing import assert_close

import torch_ort

ROOT = Path(__file__).parents[2]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CHAT_TEMPLATE = (
    "{% for each in messages %}<{{ each.role }}>{{ each.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, *arguments, typed=""):
        script = str(ROOT / "examples" / name)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """The folder of a tiny Llama with random weights, and of a tokenizer with a chat template."""
    folder = tmp_path_factory.mktemp("chat_model")
    pieces = tokenizers.ByteLevelBPETokenizer()
    texts = [text for pair in PAIRS for text in pair]
    special = ["<end>", "<user>", "<assistant>"]
    pieces.train_from_iterator(texts, 400, special_tokens=special, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token="<end>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    ends = dict.fromkeys(["eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.15, **sizes, **ends
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.min_new_tokens = 8  # or a reply could end at once, by chance
    model.save_pretrained(folder)
    return folder


def load(folder):
    return (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )


def reply_to(model, tokenizer, turns, tokens):
    messages = [
        {"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)
    ]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    ).to(model.device)
    [ids] = model.generate(**prompt, max_new_tokens=tokens)
    return tokenizer.decode(ids[prompt.input_ids.size(1) :], skip_special_tokens=True)


def replies_in(printed):
    speed = r"\[first token after [\d.]+ s, then [\d.]+ tokens/s]"
    return re.findall(rf"(?:> )+(.*?)\n{speed}", printed, re.S)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_chat_replies_to_the_whole_history(run, chat_model, scheme):
    options = "--model", chat_model, "--scheme", scheme, "--reply", 8
    printed = run("chat.py", *options, typed="Turn on the fan.\n\nThe kettle too.\n").out
    assert count("calls_replayed") >= 10 and count("fallbacks") == {}

    model, tokenizer = load(chat_model)
    model = torch_ort.quantize(model, scheme).to("ort")
    first = reply_to(model, tokenizer, ["Turn on the fan."], 8)
    second = reply_to(model, tokenizer, ["Turn on the fan.", first, "The kettle too."], 8)
    assert replies_in(printed) == [first, second]
    assert second != reply_to(model, tokenizer, ["The kettle too."], 8)


def test_chat_forgets_what_does_not_fit_and_goes_on_after_too_long_a_question(run, chat_model):
    typed = f"Turn on the fan.\n{'fan ' * 50}\nTurn on the fan.\n"
    printed = run("chat.py", "--model", chat_model, "--context", 20, "--reply", 8, typed=typed)
    first, second = replies_in(printed.out)
    assert first == second and "does not fit in 12 tokens" in printed.err


def test_lora_saves_an_adapter_that_has_learned(run, chat_model, tmp_path):
    options = "--model", chat_model, "--steps", 300, "--rate", 0.01
    printed = run("finetune_lora.py", "adapter", *options).out
    before, after = map(float, re.findall(r"loss ([\d.]+) on unseen", printed))
    assert after < before and count("fallbacks") == {}

    base, tokenizer = load(chat_model)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    request = UNSEEN[0][0]
    assert f"{request} -> {reply_to(model, tokenizer, [request], 16)!r}" in printed
    right = [reply_to(model, tokenizer, [each], 16) == command for each, command in PAIRS[::25]]
    assert sum(right) > len(right) / 2


def test_distilbert_learns_the_topics(run):
    printed = run("finetune_distilbert.py", "--steps", 6, "--dropout", 0).out
    assert "cooking: Whisk the cream" in printed and "computing: The kernel crashed" in printed
    assert count("fallbacks") == {}


def test_embedding_takes_files_as_people_save_them(run, tmp_path):
    recipe = "Sauté the onions.\nThen simmer the lentils.\n"
    files = {
        "clean.txt": recipe.encode(),
        "deeper/bom.md": recipe.encode("utf-8-sig"),
        "CRLF.TXT": recipe.replace("\n", "\r\n").encode(),
        "long.txt": b"The train was late again. " * 44 + b"Penguins huddle on the ice. " * 5,
        "empty.txt": b"",
        "blank.txt": " \r\n".encode("utf-8-sig"),
        "latin.txt": recipe.encode("latin-1"),
        "picture.png": b"\x89PNG",
    }
    (tmp_path / "notes/deeper").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "notes" / name).write_bytes(content)

    query = "birds of Antarctica"
    printed = run("embed_folder.py", "notes", "--query", query)
    assert count("graphs_run") > 0 and count("fallbacks") == {}
    assert re.findall(r"Skipped notes/(\S+): (it is empty|.* can't decode)", printed.err) == [
        ("blank.txt", "it is empty"),
        ("empty.txt", "it is empty"),
        ("latin.txt", "'utf-8' codec can't decode"),
    ]

    saved = np.load(tmp_path / "embeddings.npz")
    assert list(saved["files"]) == ["CRLF.TXT", "clean.txt", "deeper/bom.md", *["long.txt"] * 2]
    expected, asked = SentenceTransformer(MINILM, device="cpu").encode([recipe, query])
    assert_close(saved["vectors"][:3], np.stack([expected] * 3))

    # The penguins come after the model's window, and so only the second passage has them.
    start, end = saved["vectors"][3:] @ asked
    score, file = printed.out.splitlines()[1].split()
    assert file == "long.txt" and float(score) == pytest.approx(end, abs=1e-3) and end > start + 0.1


def test_passages_fit_the_window_and_leave_nothing_out():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    for length in range(1, 100):
        words = [str(i) for i in range(length)]
        passages = split(" ".join(words), tokenizer, 32)
        assert all(len(ids) <= 32 for ids in tokenizer(passages).input_ids)
        assert list(dict.fromkeys(" ".join(passages).split())) == words


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("chat.py --context 100", "--reply must be above 0 and below --context"),
        (f"chat.py --model {MINILM}", "has no chat template"),
        (f"finetune_lora.py adapter --model {MINILM}", "has no chat template"),
        ("embed_folder.py missing", "missing is not a folder"),
        ("embed_folder.py . --output missing/vectors.npz", "missing is not a folder"),
        ("embed_folder.py . --output notes.txt", "must end in .npz"),
        ("embed_folder.py .", "has no .txt or .md file"),
    ],
)
def test_a_bad_argument_is_named(run, capsys, command, message):
    with pytest.raises(SystemExit, match="2"):
        run(*command.split())
    assert message in capsys.readouterr().err


def test_an_exported_classifier_is_quantized_and_keeps_its_answers(run, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    sizes = {"dim": 64, "hidden_dim": 128, "n_layers": 1, "n_heads": 2, "initializer_range": 0.1}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    for each in (tokenizer, model):
        each.save_pretrained(tmp_path / "classifier")

    printed = run("export_and_quantize.py", "files", "--model", "classifier").out
    rows = re.findall(r"^  (\w+) +(.*)  error ([\d.]+)%", printed, re.M)
    titles, labels, errors = zip(*rows, strict=True)
    assert titles == ("PyTorch", "session", "load_onnx", "session", "load_onnx")
    assert len(set(labels)) == 1 and errors[:3] == ("0.00",) * 3
    assert all(0 < float(error) < 10 for error in errors[3:]) and count("fallbacks") == {}
    exported, quantized = (tmp_path / "files" / name for name in ("float32.onnx", "int8.onnx"))
    assert quantized.stat().st_size < exported.stat().st_size / 3


def test_the_manual_has_a_command_for_each_example():
    page = (ROOT / "docs/examples.md").read_text("utf-8")
    for script in ROOT.glob("examples/*.py"):
        assert f"`python examples/{script.name}" in page
