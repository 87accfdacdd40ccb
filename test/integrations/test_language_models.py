"""TRL's trainers, and Transformers' continuous batching and flex attention, on a tiny Llama."""

import accelerate
import datasets
import peft
import pytest
import tokenizers
import torch
import transformers as hf
import trl
from support import count, to_cpu
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:.*_compile flag")
ORT = "ort:1"
WORDS = ["<pad>", "<eos>", *map(str, range(62))]


@pytest.fixture(autouse=True)
def on_the_cpu_executor_with_no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    with torch.ort.device(ORT):
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    torch.compiler.reset()


def llama(attention="sdpa"):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
        pad_token_id=0,
        eos_token_id=1,
    )
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def tokenizer():
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>"
    )


def texts():
    rows = (torch.randint(62, [3 + i % 3]).tolist() for i in range(8))
    return ["".join(f" {word}" for word in row) for row in rows]


def train(method, where, folder, columns, settings=None, **arguments):
    """The losses and the gradients' norms of three steps."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    model = llama()
    config = getattr(trl, f"{method}Config")(
        str(folder),
        use_cpu=where == "cpu",
        bf16=False,
        max_steps=3,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings or {},
    )
    data = datasets.Dataset.from_dict({column: texts() for column in columns})
    trainer = getattr(trl, f"{method}Trainer")(
        model, args=config, train_dataset=data, processing_class=tokenizer(), **arguments
    )
    trainer.train()
    assert model.device == torch.device(where)
    return [(x["loss"], x["grad_norm"]) for x in trainer.state.log_history if "loss" in x]


def assert_trains_as_on_the_cpu(steps_on):
    assert_close(steps := steps_on(ORT), steps_on("cpu"), rtol=1e-3, atol=1e-4)
    assert len(steps) == 3 and all(norm > 0 for _, norm in steps)
    assert count("graphs_run") > 0 and count("fallbacks") == {}


def test_trl_fine_tunes_an_adapter(tmp_path):
    columns, lora = ["prompt", "completion"], peft.LoraConfig(r=4)
    assert_trains_as_on_the_cpu(lambda x: train("SFT", x, tmp_path, columns, peft_config=lora))


def test_trl_learns_preferences(tmp_path):
    columns = ["prompt", "chosen", "rejected"]
    assert_trains_as_on_the_cpu(lambda x: train("DPO", x, tmp_path, columns, ref_model=llama()))


def test_trl_learns_from_rewards(tmp_path, monkeypatch):
    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    def steps_on(where):
        """The device would draw other numbers than the CPU, so both sample with this noise."""
        noise = torch.Generator().manual_seed(0)

        def sample(chances, num_samples):
            waits = torch.empty(chances.shape).exponential_(generator=noise).to(chances.device)
            return (chances / waits).topk(num_samples).indices

        monkeypatch.setattr(torch, "multinomial", sample)
        settings = {"num_generations": 2, "max_completion_length": 4}
        return train("GRPO", where, tmp_path, ["prompt"], settings, reward_funcs=reward)

    assert_trains_as_on_the_cpu(steps_on)


@pytest.mark.parametrize("tokens_per_step", [4, 16])
def test_generate_batch(tokens_per_step):
    def generate(where):
        model = llama().eval().to(where)
        outputs = model.generate_batch(
            [[2, 5, 7], [3, 4, 9, 10, 11, 12], [8]],
            hf.GenerationConfig(max_new_tokens=6, eos_token_id=-1, pad_token_id=0),
            hf.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=tokens_per_step),
            progress_bar=False,
        )
        return [x.generated_tokens for x in outputs.values()]

    assert (tokens := generate(ORT)) == generate("cpu")
    assert [len(x) for x in tokens] == [6, 6, 6]
    assert count("graphs_run") > 0 and count("fallbacks") == {}


def test_a_model_trains_with_flex_attention():
    def run(model):
        inputs = ids.to(model.device), mask.to(model.device)
        logits = model(*inputs).logits[:, 3:]
        logits.square().mean().backward()
        return to_cpu([logits, *(x.grad for x in model.parameters())])

    ids, mask = torch.randint(2, 64, (2, 9)), torch.arange(9) >= torch.tensor([[3], [0]])
    assert_close(run(llama("flex_attention").to(ORT)), run(llama("eager")), rtol=1e-4, atol=1e-4)
    assert count("fallbacks") == {}
