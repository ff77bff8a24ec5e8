"""The CPU's lean layer parts against transformers' own, and the work that they save."""

import pytest
import torch
from support import noise_examples, tiny_backbone
from torch import nn
from torch.testing import assert_close
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

from georeason.engine import hidden_states
from georeason.engine.policy import Policy
from georeason.kernels.lean import LeanMlp, lean_norms


def outputs_and_gradients(module, weights, x):
    output = module(x)
    with torch.no_grad():
        assert torch.equal(module(x), output)  # a policy and its frozen copy must agree to the bit
    return output, torch.autograd.grad(output.sin().sum(), [x, *weights])


@pytest.mark.parametrize("shape", [(1, 9, 16), (1, 9, 3, 16)])
@pytest.mark.parametrize("size", [0, 1e-3, 50])
def test_the_norm_and_its_gradients_are_llamas_and_gemmas_is_left_alone(shape, size):
    torch.manual_seed(0)
    theirs, x = LlamaRMSNorm(16), (size * torch.randn(shape)).requires_grad_()
    nn.init.normal_(theirs.weight)
    [(_, _, ours)] = lean_norms(nn.Sequential(Gemma3RMSNorm(16), theirs))
    assert_close(*(outputs_and_gradients(each, [theirs.weight], x) for each in (ours, theirs)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
def test_the_mlp_and_its_gradients_are_llamas(activation):
    torch.manual_seed(0)
    theirs = LlamaMLP(LlamaConfig(hidden_size=32, intermediate_size=24, hidden_act=activation))
    ours, x = LeanMlp(theirs, 24), torch.randn(1, 9, 32, requires_grad=True)
    assert ours.swiglu == (activation == "silu")
    assert_close(*(outputs_and_gradients(each, list(theirs.parameters()), x) for each in (ours, theirs)))


def test_the_last_mlp_gets_only_the_tokens_that_are_asked_for(tmp_path):
    backbone, rows = tiny_backbone("qwen3_vl"), []
    [start] = Policy(backbone, 9).ask(noise_examples(tmp_path, 1))
    layers = backbone.model.get_decoder().layers
    for layer in layers:
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    hidden_states(backbone, [start, start.parent, start])
    assert rows == [len(start.tree)] * (len(layers) - 1) + [2]
