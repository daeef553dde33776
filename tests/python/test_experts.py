"""transformers' mixtures of experts, as they are."""

import copy

import pytest
import torch
import transformers as hf

import warpweld
from harness import BF16, counted
from test_decoding import compiled_generate
from warpweld.frontend.cudagraphs.obstacles import obstacle
from warpweld.frontend.explain import capture_passes
from warpweld.frontend.translate import home_device
from warpweld.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
thorough = pytest.mark.thorough

WORDS = 104
SIZES = {
    "vocab_size": WORDS,
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "eos_token_id": None,
}


def mixtral():
    return hf.MixtralConfig(num_local_experts=8, **SIZES)


def olmoe():
    return hf.OlmoeConfig(num_experts=8, **SIZES)


def built(config, device, **settings):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(config(), dtype=BF16, **settings).to(device)


def step(model, call, tokens):
    """With the loss that balances the experts."""
    model.zero_grad()
    result = call(input_ids=tokens, labels=tokens, use_cache=False, output_router_logits=True)
    result.loss.backward()
    gradients = torch.cat([each.grad.flatten() for each in model.parameters()])
    return [each.detach().float() for each in (result.logits, result.router_logits[0], gradients)]


@pytest.mark.parametrize("config", [olmoe, pytest.param(mixtral, marks=thorough)])
def test_training_needs_no_fallback_and_is_as_accurate_as_eager(new, device, config):
    model, tokens = built(config, device).train(), new.integers(0, WORDS, 2, 8)
    # The first call also installs the hooks that collect the routers' logits, which Dynamo cannot trace.
    exact, eager = (step(twin, twin, tokens) for twin in (copy.deepcopy(model).float(), model))
    with counted(fallbacks=0):
        compiled = step(model, torch.compile(model, backend="warpweld", fullgraph=True), tokens)
    for ours, theirs, truth in zip(compiled, eager, exact, strict=True):
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm() + 2e-3 * truth.norm()


@pytest.mark.host
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("config", [mixtral, pytest.param(olmoe, marks=thorough)])
@torch.no_grad()
def test_a_layer_is_all_kernels_so_a_cuda_graph_can_record_it(config, implementation):
    """On the meta device transformers counts tokens in integers, as it does on a GPU."""
    layer = built(config, "meta", experts_implementation=implementation).eval().model.layers[0].mlp
    x = torch.empty(16, 1, 64, dtype=BF16, device="meta")
    report = warpweld.explain(layer, x)
    assert not report.fallbacks and not report.library_calls
    ((only, _),) = capture_passes(layer, (x,), {}, Options())
    assert obstacle(only.trace, only.translation, home_device(only.trace)) is None


@thorough
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@torch.no_grad()
def test_decoding_needs_no_fallback(new, device, implementation):
    model = built(mixtral, device, experts_implementation=implementation).eval()
    settings = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with counted(fallbacks=0):
        result = compiled_generate(model, new.integers(0, WORDS, 2, 5), **settings)
    eager = model(result.sequences[:, :-1]).logits[:, -4:].float()
    assert (torch.stack(result.logits, 1) - eager).norm() <= 0.03 * eager.norm()
