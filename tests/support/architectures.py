"""Many architectures from small random configs, each with a batch that gives a loss."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from support.torch_models import bert, images, tokens

_SMALL = {
    **dict.fromkeys(("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("intermediate_size", "encoder_ffn_dim", "decoder_ffn_dim", "ffn_dim", "d_ff", "hidden_dim"), 24),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 12),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("pad_token_id", "decoder_start_token_id"), 0),
    **dict.fromkeys(("bos_token_id", "eos_token_id"), 1),
    **dict.fromkeys(("hidden_size", "embedding_size", "word_embed_proj_dim", "pooler_hidden_size"), 32),
    **{"vocab_size": 50, "num_key_value_heads": 2, "num_experts_per_tok": 2, "max_position_embeddings": 32},
    **{"head_dim": 8, "d_kv": 8, "image_size": 32},
}
_CHANCES = ("drop", "jitter", "mask_time_prob")


def _settings(kind, changes):
    """Every size that the config has is made small, and nothing is left to chance."""
    defaults = kind().to_dict()
    named = {kind.attribute_map.get(name, name): size for name, size in _SMALL.items()}
    chances = [name for name, x in defaults.items() if isinstance(x, float) and any(map(name.count, _CHANCES))]
    return {name: size for name, size in named.items() if name in defaults} | dict.fromkeys(chances, 0.0) | changes


def _library(name, batch, **changes):
    def make():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**_settings(kind.config_class, changes))), batch()

    return make


def _masked():
    return bert()[1]


def _pictures():
    return images(32)


def _clip():
    text, vision = (
        _settings(transformers.CLIPTextConfig, {}),
        _settings(transformers.CLIPVisionConfig, {"patch_size": 8}),
    )
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8))
    scored = Scored(model, lambda out: out.loss, return_loss=True)
    return scored, (tokens(4)["input_ids"], _pictures()["pixel_values"])


def _detr():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1], out_indices=[2])
    settings = _settings(transformers.DetrConfig, {"backbone_config": backbone, "num_queries": 5})
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(**settings))
    scored = Scored(model, lambda out: out.logits.square().mean() + out.pred_boxes.mean())
    return scored, (_pictures()["pixel_values"],)


class Scored(nn.Module):
    def __init__(self, model, score, **options):
        super().__init__()
        self.model, self.score, self.options = model, score, options

    def forward(self, *inputs):
        return self.score(self.model(*inputs, **self.options))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.SiLU())
        self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 8, 3, padding="same"), nn.BatchNorm2d(8), nn.PReLU())
        self.up, self.last = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(16, 3, 1)

    def forward(self, x, classes):
        fine = self.first(x)
        coarse = self.down(fine)
        parts = [fine, self.up(coarse), F.interpolate(coarse, scale_factor=2, mode="bilinear")]
        return F.cross_entropy(self.last(torch.cat(parts, 1)), classes)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Transformer(8, 2, 2, 2, 12, dropout=0, batch_first=True)

    def forward(self, source, target, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return F.smooth_l1_loss(self.body(source, target, tgt_mask=causal, src_key_padding_mask=padding), target)


def _recurrent(kind):
    layer = kind(4, 6, 2, batch_first=True, bidirectional=True)
    return Scored(layer, lambda out: out[0].square().mean()), (torch.randn(3, 5, 4),)


_CAUSAL = """Mistral Qwen2 Qwen3 Qwen2Moe Qwen3Moe Olmoe Gemma Gemma2 Gemma3 Phi Phi3 GPTNeoX OPT Bloom Falcon
Mpt StableLm Starcoder2 Cohere Olmo2 GPTBigCode Granite GraniteMoe GptOss XGLM"""
_MASKED = "Roberta DistilBert Albert Electra Deberta DebertaV2 MPNet RoFormer ConvBert"
_STAGES = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 3}
_SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4, "patch_size": 2, "num_labels": 3}
_SOUND = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (6, 3), "num_conv_pos_embeddings": 4}
ARCHITECTURES = {
    **{name: _library(f"{name}ForCausalLM", tokens) for name in _CAUSAL.split()},
    **{name: _library(f"{name}ForMaskedLM", _masked) for name in _MASKED.split()},
    **{name: _library(f"{name}ForConditionalGeneration", _masked) for name in ("Bart", "MBart", "Pegasus", "MT5")},
    "GPTJ": _library("GPTJForCausalLM", tokens, rotary_dim=4),
    "Mamba": _library("MambaForCausalLM", tokens, state_size=4),
    "ModernBert": _library("ModernBertForMaskedLM", _masked, local_attention=4),
    "DeepseekV3": _library(
        "DeepseekV3ForCausalLM",
        tokens,
        first_k_dense_replace=1,
        n_group=2,
        topk_group=1,
        num_key_value_heads=4,
        kv_lora_rank=8,
        q_lora_rank=8,
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        v_head_dim=8,
    ),
    "Llama4": _library("Llama4ForCausalLM", tokens, intermediate_size_mlp=24),
    "DynamicRope": _library("LlamaForCausalLM", tokens, rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    "GPT2Classifier": _library("GPT2ForSequenceClassification", lambda: tokens() | {"labels": torch.tensor([0, 1, 1])}),
    "ConvNext": _library("ConvNextForImageClassification", _pictures, **_STAGES),
    "ConvNextV2": _library("ConvNextV2ForImageClassification", _pictures, **_STAGES),
    "Swin": _library("SwinForImageClassification", _pictures, **_SWIN),
    "Swinv2": _library("Swinv2ForImageClassification", _pictures, **_SWIN),
    "MobileNetV2": _library(
        "MobileNetV2ForImageClassification", _pictures, depth_multiplier=0.1, output_stride=8, num_labels=3
    ),
    "RegNet": _library("RegNetForImageClassification", _pictures, **_STAGES, groups_width=4),
    "Beit": _library(
        "BeitForImageClassification", _pictures, patch_size=8, use_relative_position_bias=True, num_labels=3
    ),
    "Dinov2": _library("Dinov2ForImageClassification", lambda: images(24), patch_size=8, num_labels=3),
    "Segformer": _library(
        "SegformerForSemanticSegmentation",
        lambda: _pictures() | {"labels": torch.randint(2, (4, 32, 32))},
        num_encoder_blocks=2,
        depths=[1, 1],
        hidden_sizes=[8, 16],
        num_attention_heads=[1, 2],
        sr_ratios=[2, 1],
        decoder_hidden_size=8,
    ),
    "Wav2Vec2": _library(
        "Wav2Vec2ForSequenceClassification",
        lambda: {
            "input_values": torch.randn(3, 90),
            "attention_mask": (torch.arange(90) < torch.tensor([[90], [70], [50]])).long(),
            "labels": torch.tensor([0, 1, 1]),
        },
        **_SOUND,
    ),
    "CLIP": _clip,
    "DETR": _detr,
    "UNet": lambda: (UNet(), (torch.randn(3, 3, 8, 8), torch.randint(3, (3, 8, 8)))),
    "Transformer": lambda: (
        Translator(),
        (torch.randn(3, 5, 8), torch.randn(3, 4, 8), torch.arange(5) >= torch.tensor([[5], [3], [2]])),
    ),
    "LSTM": lambda: _recurrent(nn.LSTM),
    "GRU": lambda: _recurrent(nn.GRU),
}


def build(name):
    return ARCHITECTURES[name]()
