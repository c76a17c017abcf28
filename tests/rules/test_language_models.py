"""Unmodified transformers models, at a tiny size."""

import pytest
import torch
import transformers as hf

import fastops
from fastops._tools.profiling import kernels_run

from ..models import MODELS, VOCABULARY


def _accumulate(model, step, batches):
    model.zero_grad()
    losses = []
    for tokens, labels in batches:
        losses.append(step(tokens, labels)[0])
        (losses[-1] / len(batches)).backward()
    return losses, {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("BERT", "loss alone"),
        ("GPT-2", "loss alone"),
        ("GPT-2", "logits too"),
        ("Qwen2", "checkpointing"),
        ("Gemma 2", "dynamic"),
    ],
)
# Or a side effect in the checkpointed layers of transformers breaks the graph.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_loss_and_gradients(device, name, variant):
    model = MODELS[name]().to(device)
    model.loss_function = model.loss_function  # or GPT-2's warning breaks the graph
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    if variant == "checkpointing":
        model.gradient_checkpointing_enable()
    batches = []
    for length in (7, 9 if variant == "dynamic" else 7):
        tokens = torch.randint(3, VOCABULARY, (3, length), device=device)
        batches.append((tokens, tokens.masked_fill(tokens % 3 == 0, -100)))

    def step(tokens, labels):
        output = model(input_ids=tokens, labels=labels)
        return (output.loss, output.logits) if variant == "logits too" else (output.loss,)

    fastops.enable("linear_cross_entropy", "cross_entropy", force=True)
    compiled = torch.compile(step, dynamic=variant == "dynamic")
    torch.testing.assert_close(
        _accumulate(model, compiled, batches), _accumulate(model, step, batches)
    )
    torch.testing.assert_close(compiled(*batches[0]), step(*batches[0]))
    kernel = "fastops::_cross_entropy_stats" if variant == "logits too" else "fastops::_head_stats"
    assert kernel in kernels_run(compiled, *batches[0])


def _train(device, folder, name, compiles):
    torch.manual_seed(0)
    tokens = torch.randint(3, VOCABULARY, (8, 7))
    examples = [{"input_ids": row, "labels": row} for row in tokens]
    arguments = hf.TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
    )
    model = MODELS[name]()
    if compiles:
        model.loss_function = model.loss_function
    trainer = hf.Trainer(model, arguments, train_dataset=examples)
    if compiles:
        trainer.compute_loss = torch.compile(trainer.compute_loss)
    trainer.train()
    curve = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return curve, trainer.evaluate(examples)["eval_loss"], kernels_run(trainer.train)


@pytest.mark.parametrize("name", ["Granite"])
@pytest.mark.slow
def test_a_trainer_whose_loss_is_compiled(device, tmp_path, name):
    fastops.enable("linear_cross_entropy", force=True)
    *stock, _ = _train(device, tmp_path, name, compiles=False)
    *ours, kernels = _train(device, tmp_path, name, compiles=True)
    assert "fastops::_head_stats" in kernels
    assert len(ours[0]) == 6
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=0)
