"""Small models of six families, in bfloat16: what they leave to ATen, and how close they come to float32."""

import copy

import pytest
import torch
import transformers as hf

from harness import BF16, counted

WORDS = 64
TEXT = {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2, "use_cache": False}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 48}


def llama4(new):
    experts = {
        "num_local_experts": 4,
        "intermediate_size_mlp": 48,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 8,
    }
    return hf.Llama4ForCausalLM(hf.Llama4TextConfig(**TEXT, **HEADS, **experts)), {
        "input_ids": new.integers(0, WORDS, 2, 12)
    }


def mamba2(new):
    config = hf.Mamba2Config(
        **TEXT | {"num_hidden_layers": 1}, num_heads=4, head_dim=16, state_size=8, n_groups=1, chunk_size=8
    )
    return hf.Mamba2ForCausalLM(config), {"input_ids": new.integers(0, WORDS, 2, 12)}


def gemma3(new):
    text = hf.Gemma3TextConfig(
        **TEXT, **HEADS, sliding_window=4, layer_types=["sliding_attention", "full_attention"]
    )
    vision = hf.SiglipVisionConfig(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=16,
        patch_size=4,
    )
    config = hf.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=WORDS - 1
    )
    tokens = new.integers(0, WORDS - 1, 1, 12)
    tokens[:, 2:6] = WORDS - 1
    inputs = {
        "input_ids": tokens,
        "token_type_ids": (tokens == WORDS - 1).long(),
        "pixel_values": new.normal(1, 3, 16, 16),
    }
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.02)
    return model, inputs


def wav2vec2(new):
    convolutions = {
        "conv_dim": (16, 16),
        "conv_kernel": (10, 3),
        "conv_stride": (5, 2),
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
    }
    config = hf.Wav2Vec2Config(
        vocab_size=WORDS,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=48,
        **convolutions,
    )
    return hf.Wav2Vec2ForCTC(config), {"input_values": new.normal(2, 200)}


def detr(new):
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("ffn_dim", 48), ("attention_heads", 2))
    }
    config = hf.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, **sizes)
    return hf.DetrForObjectDetection(config), {"pixel_values": new.normal(1, 3, 32, 32)}


def stable_diffusion3(new):
    sizes = {
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": 8,
        "caption_projection_dim": 32,
        "pooled_projection_dim": 8,
    }
    model = pytest.importorskip("diffusers").SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        pos_embed_max_size=8,
        qk_norm="rms_norm",
        **sizes,
    )
    return model, {
        "hidden_states": new.normal(1, 4, 8, 8),
        "encoder_hidden_states": new.normal(1, 6, 8),
        "pooled_projections": new.normal(1, 8),
        "timestep": new.of([5], torch.int64),
    }


@pytest.mark.thorough
@pytest.mark.parametrize("build", [llama4, mamba2, gemma3, wav2vec2, detr, stable_diffusion3])
@torch.no_grad()
def test_a_model_needs_no_fallback_and_is_as_accurate_as_eager(new, device, build):
    torch.manual_seed(0)
    model, inputs = build(new)
    exact = model.to(device).eval()(**inputs)[0]
    model = copy.deepcopy(model).to(BF16)
    inputs = {name: x.to(BF16) if x.is_floating_point() else x for name, x in inputs.items()}
    with counted(fallbacks=0):
        compiled = torch.compile(model, backend="warpweld")(**inputs)[0]
    assert (compiled - exact).norm() <= 2 * (model(**inputs)[0] - exact).norm() + 2e-3 * exact.norm()
