"""The device under libraries of models, and with pretrained ones."""

import copy

import diffusers
import lightning
import peft
import PIL.Image
import pytest
import sentence_transformers
import torch
import transformers as hf
from support import count, run_python
from support.training import batch, network
from torch.testing import assert_close

import torch_ort.lightning

T5, WHISPER, VIT = "google-t5/t5-small", "openai/whisper-tiny", "google/vit-base-patch16-224"
ORT = "ort:1"


@pytest.fixture(autouse=True)
def bare_name_means_onnxruntime():
    with torch.ort.device(ORT):
        yield


def tone():
    return (torch.arange(32000) * torch.linspace(0.05, 0.3, 32000)).sin().numpy()


def test_a_pipeline_classifies_an_image():
    image = PIL.Image.linear_gradient("L").convert("RGB")
    expected = hf.pipeline("image-classification", VIT, device="cpu")(image)
    pipeline = hf.pipeline("image-classification", VIT, device="ort")
    assert pipeline.model.device == torch.device(ORT)
    assert pipeline(image) == [
        {**x, "score": pytest.approx(x["score"], abs=1e-4)} for x in expected
    ]
    assert count("graphs_run") > 0 and count("fallbacks") == {}


@pytest.mark.parametrize("beams", [1, 2])
def test_a_pipeline_transcribes(beams):
    def transcribe(device):
        pipeline = hf.pipeline("automatic-speech-recognition", WHISPER, device=device)
        return pipeline(tone(), generate_kwargs={"max_new_tokens": 6, "num_beams": beams})

    assert transcribe("ort") == transcribe("cpu")
    assert count("graphs_run") > 0 and count("fallbacks") == {}


def test_a_model_is_loaded_onto_the_device_and_generates():
    tokenizer = hf.AutoTokenizer.from_pretrained(T5)
    texts = [
        f"translate English to German: {x}" for x in ("The house is old.", "I like tea a lot.")
    ]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    reference = hf.AutoModelForSeq2SeqLM.from_pretrained(T5)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(T5, device_map="ort")
    assert all(p.is_ort for p in model.parameters())

    def generate(model, **options):
        moved = copy.copy(inputs).to(model.device)
        return model.generate(**moved, max_new_tokens=10, **options).tolist()

    def sample(seed, **options):
        torch.manual_seed(seed)
        return generate(model, do_sample=True, **options)

    greedy = generate(reference)
    assert tokenizer.decode(greedy[0], skip_special_tokens=True) == "Das Haus ist alt."
    assert generate(model, num_beams=3) == generate(reference, num_beams=3)
    assert sample(0, top_k=1) == greedy
    hot = {"temperature": 3.0, "top_p": 0.9}
    assert sample(0, **hot) == sample(0, **hot) != sample(1, **hot)
    assert count("fallbacks") == {}


def test_lora_fine_tunes_as_on_the_cpu():
    def losses(model):
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
        inputs = {"input_ids": ids.to(model.device), "labels": ids.flip(1).to(model.device)}
        for _ in range(5):
            loss = model(**inputs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    base, ids = hf.AutoModelForSeq2SeqLM.from_pretrained(T5), torch.randint(100, 900, (2, 6))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4))
    actual = list(losses(copy.deepcopy(model).to("ort")))
    assert actual == pytest.approx(list(losses(model)), abs=1e-3)
    assert actual[-1] < actual[0] - 0.2 and count("fallbacks") == {}


def test_an_adapter_is_loaded_for_a_model_on_the_device(tmp_path):
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model, x = peft.get_peft_model(network(), config), batch(0)[0]
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(network().to("ort"), tmp_path)
    assert_close(loaded(x.to("ort")).cpu(), model(x))


def test_sentence_transformers_encodes():
    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["A short one.", "And a longer one too."],
    )
    expected = sentence_transformers.SentenceTransformer(name, device="cpu").encode(texts)
    actual = sentence_transformers.SentenceTransformer(name, device="ort").encode(texts)
    assert_close(actual, expected)
    assert count("graphs_run") > 0 and count("fallbacks") == {}


def test_a_diffusers_pipeline_denoises():
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    unet = diffusers.UNet2DModel(16, block_out_channels=(32, 32), layers_per_block=1, **blocks)
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())

    def images(device):
        options = {"generator": torch.Generator().manual_seed(0), "output_type": "np"}
        return pipeline.to(device)(num_inference_steps=3, **options).images

    assert_close(images("ort"), images("cpu"), atol=1e-4, rtol=0)
    assert count("graphs_run") > 0 and count("fallbacks") == {}


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.seen = network(), set()

    def training_step(self, pair):
        logits = self.network(pair[0])
        self.seen.add((logits.device.type, logits.dtype))
        loss = torch.nn.functional.cross_entropy(logits, pair[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [
        ("32-true", torch.float32, 1e-5),
        ("16-mixed", torch.float16, 2e-3),
        ("bf16-mixed", torch.bfloat16, 1e-2),
    ],
)
def test_lightning_trains_on_it(precision, dtype, tolerance, tmp_path):
    def fit(**options):
        model = Classifier()
        trainer = lightning.Trainer(
            max_epochs=2, default_root_dir=tmp_path, logger=False, **options
        )
        trainer.fit(model, torch.utils.data.DataLoader(list(map(batch, range(3))), batch_size=None))
        return model, trainer.checkpoint_callback.best_model_path

    (model, path), (expected, _) = (
        fit(accelerator="ort", precision=precision),
        fit(accelerator="cpu"),
    )
    assert model.seen == {("ort", dtype)}
    assert_close(model.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)
    assert_close(Classifier.load_from_checkpoint(path, "cpu").state_dict(), model.state_dict())
    assert count("fallbacks") == {}
    assert isinstance(
        lightning.Trainer(accelerator="ort", logger=False).accelerator,
        torch_ort.lightning.OrtAccelerator,
    )


@pytest.mark.parametrize("first", ["kernels", "torch_ort.eager"])
def test_hub_kernels_leave_the_device_alone_in_any_order_of_imports(first):
    program = f"""
        import {first}
        import kernels, torch, torch_ort.eager
        model = torch.nn.ReLU()
        print(kernels.kernelize(model, device="ort", mode=kernels.Mode.TRAINING) is model)
    """
    assert run_python(program) == "True\n"
