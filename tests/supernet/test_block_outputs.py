from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cafenet
from supernet.tracing.block_outputs import noted_outputs
from tests.supernet.test_transformers import FAMILIES, TOKENS, build, logits


def outputs_of(model, inputs):
    return cafenet.Supernet(model, inputs).found.block_outputs


@pytest.mark.parametrize("family", FAMILIES)
def test_noting_every_layer_changes_no_result(family):
    model, inputs = build(family), FAMILIES[family][2]
    with noted_outputs(model, outputs_of(model, inputs)) as seen:
        noted = logits(model, inputs)
    assert_close(noted, logits(model, inputs))
    assert len(seen) >= model.config.num_hidden_layers


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_loss_on_the_outputs_leaves_padding_alone(checkpointing):
    model, mask = build("bert").train(), torch.ones_like(TOKENS)
    mask[:, -2:] = 0
    inputs = {"input_ids": TOKENS, "attention_mask": mask}
    blocks, gradients = outputs_of(model, inputs), []
    if checkpointing:
        for layer in model.bert.encoder.layer:
            layer._call_impl = partial(checkpoint, layer._call_impl, use_reentrant=False)
    for weight in (0, 1):
        model.zero_grad()
        torch.manual_seed(0)
        with noted_outputs(model, blocks) as seen:
            loss = logits(model, inputs)[:, 0].sum()
        (loss + weight * sum(each[..., 0].sum() for each in seen.values())).backward()
        gradients.append(model.bert.embeddings.position_embeddings.weight.grad[: mask.shape[1]])
    assert (gradients[1] != gradients[0]).any(dim=1).tolist() == mask[0].bool().tolist()


@torch.no_grad()
def test_torchs_own_encoder_is_noted_with_its_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    padding = torch.arange(5) > torch.tensor([[4], [2]])
    inputs = {"src": torch.randn(2, 5, 8), "src_key_padding_mask": padding}
    with noted_outputs(encoder.eval(), outputs_of(encoder, inputs)) as seen:
        encoder(**inputs)
    assert [each.shape for each in seen.values()] == [(2, 5, 8)] * 2
