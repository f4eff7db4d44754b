"""The hyper-parameters of well-known language models, which can be given as MODEL by name."""

from shardwright.frontends.decoders import DecoderShape, GroupedRouting, Latent


def gpt(
    layers: int, width: int, heads: int, *, vocabulary: int = 50257, length: int = 2048, dropout: float = 0.1
) -> DecoderShape:
    """A member of the GPT-2 and GPT-3 family."""
    return DecoderShape(
        vocabulary=vocabulary,
        length=length,
        layers=layers,
        width=width,
        hidden=4 * width,
        heads=heads,
        rotary_base=None,
        norm="layer",
        activation="gelu_tanh",
        gated=False,
        fused_qkv=True,
        attention_bias=True,
        feed_forward_bias=True,
        tied_head=True,
        embedding_dropout=dropout,
        attention_dropout=dropout,
        residual_dropout=dropout,
    )


def _llama3(layers: int, width: int, hidden: int, heads: int) -> DecoderShape:
    return DecoderShape(
        vocabulary=128256,
        length=8192,
        layers=layers,
        width=width,
        hidden=hidden,
        heads=heads,
        key_value_heads=8,
        rotary_base=5e5,
    )


def _qwen3_experts(layers: int, width: int, hidden: int, heads: int) -> DecoderShape:
    return DecoderShape(
        vocabulary=151936,
        length=4096,
        layers=layers,
        width=width,
        hidden=hidden,
        heads=heads,
        key_value_heads=4,
        head_size=128,
        head_norms=True,
        rotary_base=1e6,
        eps=1e-6,
        experts=128,
        experts_per_token=8,
    )


PRESETS: dict[str, DecoderShape] = {
    "gpt3-175b": gpt(96, 12288, 96),
    "llama3-8b": _llama3(32, 4096, 14336, 32),
    "llama3-70b": _llama3(80, 8192, 28672, 64),
    "llama3-405b": _llama3(126, 16384, 53248, 128),
    "mixtral-8x7b": DecoderShape(
        vocabulary=32000,
        length=32768,
        layers=32,
        width=4096,
        hidden=14336,
        heads=32,
        key_value_heads=8,
        rotary_base=1e6,
        experts=8,
    ),
    "qwen3-30b-a3b": _qwen3_experts(48, 2048, 768, 32),
    "qwen3-235b-a22b": _qwen3_experts(94, 4096, 1536, 64),
    "deepseek-v3": DecoderShape(
        vocabulary=129280,
        length=4096,
        layers=61,
        width=7168,
        hidden=2048,
        heads=128,
        head_size=192,
        latent=Latent(query_rank=1536, key_value_rank=512, rotary_size=64, value_size=128),
        eps=1e-6,
        experts=256,
        experts_per_token=8,
        routing=GroupedRouting(groups=8, groups_per_token=4, scale=2.5),
        shared_hidden=2048,
        dense_layers=3,
        dense_hidden=18432,
    ),
}
