"""`fuse_head` on transformers models, and under the Trainer."""

import copy

import peft
import pytest
import torch
import transformers as hf

import fastops
from fastops._tools.profiling import kernels_run

from ..models import MODELS, VOCABULARY

pytestmark = pytest.mark.filterwarnings("error:fastops.fuse_head")

HEAD = "fastops::_head_stats"
_BART_SIZES = "layers", "attention_heads", "ffn_dim"


def _step(model, tokens):
    model.zero_grad()
    output = model(input_ids=tokens, labels=tokens.masked_fill(tokens % 3 == 0, -100))
    (output.loss / 3).backward()
    return output.loss, output.logits.clone(), [p.grad for p in model.parameters()]


def _check(device, name, prepare):
    stock = MODELS[name]().to(device)
    ours = prepare(fastops.fuse_head(copy.deepcopy(stock)))
    for length in (11, 13):
        tokens = torch.randint(3, VOCABULARY, (3, length), device=device)
        torch.testing.assert_close(_step(ours, tokens), _step(stock, tokens))
    return kernels_run(_step, ours, tokens)


@pytest.mark.parametrize("name", MODELS)
def test_the_models_own_loss_gradients_and_logits(device, name):
    assert HEAD in _check(device, name, lambda model: model)


@pytest.mark.parametrize("name", ["GPT-2", "Gemma 2"])
def test_compiled(device, name):
    assert HEAD in _check(device, name, torch.compile)


def test_one_graph_leaves_the_head_to_the_rules(device):
    fastops.enable("linear_cross_entropy", force=True)
    model = fastops.fuse_head(MODELS["Llama"]().to(device))
    loss_of = torch.compile(lambda t: model(input_ids=t, labels=t).loss, fullgraph=True)
    tokens = torch.randint(3, VOCABULARY, (3, 11), device=device)
    with pytest.warns(UserWarning, match="fullgraph"):
        torch.testing.assert_close(loss_of(tokens), model(input_ids=tokens, labels=tokens).loss)
    assert HEAD in kernels_run(loss_of, tokens)


@pytest.mark.parametrize("name", ["GPT-2", "T5"])
def test_generating_and_saving(device, name, tmp_path):
    stock = MODELS[name]().to(device).eval()
    ours, prompt = (
        fastops.fuse_head(copy.deepcopy(stock)),
        torch.randint(3, 99, (4, 9), device=device),
    )
    options = {"max_new_tokens": 3, "num_beams": 2}
    assert torch.equal(ours.generate(prompt, **options), stock.generate(prompt, **options))
    ours.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path).to(device)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict())


def test_an_adapter_on_the_head_is_right_and_says_why(device):
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    MODELS["adapted"] = lambda: peft.get_peft_model(MODELS["Qwen2"](), config)
    try:
        with pytest.warns(UserWarning, match="`add` reads them"):
            assert HEAD not in _check(device, "adapted", lambda model: model)
    finally:
        del MODELS["adapted"]


def test_a_bias_after_the_head(device, monkeypatch):
    def bart():
        sizes = {f"{side}coder_{size}": 2 for side in ("en", "de") for size in _BART_SIZES}
        config = hf.BartConfig(vocab_size=VOCABULARY, d_model=16, dropout=0.0, **sizes)
        model = hf.BartForConditionalGeneration(config)
        model.final_logits_bias.normal_()
        return model

    monkeypatch.setitem(MODELS, "BART", bart)
    assert HEAD in _check(device, "BART", lambda model: model)


def test_a_head_that_is_replaced_later_says_so():
    model = MODELS["Llama"]()
    fastops.fuse_head(model).set_output_embeddings(torch.nn.Linear(16, VOCABULARY))
    with pytest.warns(UserWarning, match="a new head"):
        _step(model, torch.randint(3, VOCABULARY, (3, 11)))


def _trainer(device, folder, name, fuses, lora=False, **settings):
    torch.manual_seed(0)
    examples = [{"input_ids": row, "labels": row} for row in torch.randint(3, VOCABULARY, (16, 17))]
    if name == "T5":  # the label smoother takes away the labels, from which T5 makes these
        examples = [example | {"decoder_input_ids": example["labels"]} for example in examples]
    arguments = hf.TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.5,
        logging_steps=1,
        save_steps=2,
        **settings,
    )
    model = MODELS[name]()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    trainer = hf.Trainer(model, arguments, train_dataset=examples, eval_dataset=examples)
    return fastops.fuse_head(trainer) if fuses else trainer


def _history(trainer):
    return [(e["loss"], e["grad_norm"]) for e in trainer.state.log_history if "loss" in e]


_EVERYTHING = {
    "bf16": True,
    "label_smoothing_factor": 0.1,
    "lora": True,
    "gradient_checkpointing": True,
}


@pytest.fixture
def _same_precision_afterwards():
    """A Trainer that compiles turns TF32 on, and Dynamo copies that to the matmuls' own setting."""
    before = torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    yield
    torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPT-2", {}),
        ("T5", {"label_smoothing_factor": 0.1}),
        ("Granite", {"bf16": True}),
        ("Qwen2", {"lora": True, "gradient_checkpointing": True}),
        ("Gemma 2", _EVERYTHING),
        ("Llama", {"torch_compile": True, "bf16": True, "label_smoothing_factor": 0.1}),
    ],
)
@pytest.mark.usefixtures("_same_precision_afterwards")
def test_the_trainer(device, tmp_path, name, settings):
    def run(fuses):
        trainer = _trainer(device, tmp_path, name, fuses, **settings)
        kernels = kernels_run(trainer.train)
        logits = trainer.predict(trainer.eval_dataset).predictions
        logits = torch.tensor(logits[0] if name == "T5" else logits)
        return kernels, (_history(trainer), trainer.evaluate()["eval_loss"]), logits

    stock, ours = run(False), run(True)
    assert HEAD in ours[0]
    tolerance = 2**-6 if "bf16" in settings else 1e-4
    torch.testing.assert_close(ours[1], stock[1], rtol=tolerance, atol=0)
    assert (ours[2] - stock[2]).norm() <= tolerance * stock[2].norm()


def test_resuming(device, tmp_path):
    whole, resumed = (_trainer(device, tmp_path, "Llama", fuses=True) for _ in range(2))
    whole.train()
    assert HEAD in kernels_run(resumed.train, str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_a_trainer_that_makes_its_own_model(tmp_path):
    given = _trainer("cpu", tmp_path, "Llama", fuses=False)
    trainer = hf.Trainer(
        None, given.args, model_init=MODELS["Llama"], train_dataset=given.train_dataset
    )
    assert HEAD in kernels_run(fastops.fuse_head(trainer).train)
