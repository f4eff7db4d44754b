"""The fixed workloads on which speed is compared, as plain PyTorch modules.

Each factory returns ``(model, batch)``; ``model(*batch)`` is the scalar loss. They train with AdamW (lr 3e-4, PyTorch's
other defaults), but for a model in eval mode, which is run for its outputs.
"""

import torch
from breadth_models import MODELS, Trained, Workload, from_transformers
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.head_size, self.dropout = width // heads, dropout
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        rows, length, _ = x.shape
        h = self.norm1(x)
        q, k, v = (p(h).view(rows, length, -1, self.head_size).transpose(1, 2) for p in (self.q, self.k, self.v))
        h = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        h = self.out(h.transpose(1, 2).reshape(rows, length, -1))
        x = x + F.dropout(h, self.dropout)
        return x + F.dropout(self.down(F.gelu(self.up(self.norm2(x)))), self.dropout)


class Gpt(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, length: int, vocab: int, dropout: float) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocab, width), nn.Embedding(length, width)
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.02)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        logits = F.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, pairs: int) -> None:
        super().__init__()
        self.up = nn.ModuleList(nn.Linear(width, hidden) for _ in range(pairs))
        self.down = nn.ModuleList(nn.Linear(hidden, width) for _ in range(pairs))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        for up, down in zip(self.up, self.down, strict=True):
            x = x + down(F.relu(up(x)))
        return F.mse_loss(x, y)


def gpt(rows: int, layers: int, width: int, heads: int, length: int, vocab: int, dropout: float) -> Workload:
    ids = torch.randint(vocab, (rows, length + 1))
    model = Gpt(layers, width, heads, length, vocab, dropout)
    return model, (ids[:, :-1].contiguous(), ids[:, 1:].contiguous())


def gpt_bytes() -> Workload:
    """11M parameters, dropout on: bound by activations."""
    return gpt(rows=8, layers=6, width=384, heads=6, length=256, vocab=256, dropout=0.1)


def gpt_plain() -> Workload:
    """The same without dropout, which lets PyTorch use its fused attention."""
    return gpt(rows=8, layers=6, width=384, heads=6, length=256, vocab=256, dropout=0.0)


def gpt_finetune() -> Workload:
    """81M parameters (distilgpt2's shape), small batch: bound by weights and optimizer."""
    return gpt(rows=2, layers=6, width=768, heads=12, length=128, vocab=50257, dropout=0.1)


def mlp_wide() -> Workload:
    """67M parameters, 64 rows: data parallelism is the wrong plan."""
    return Mlp(2048, 8192, pairs=2), (torch.randn(64, 2048), torch.randn(64, 2048))


def gpt2_small() -> Workload:
    """124M parameters, 8,192 tokens: for GPUs only."""
    return gpt(rows=8, layers=12, width=768, heads=12, length=1024, vocab=50257, dropout=0.1)


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.network(images).logits, labels)


def resnet50() -> Workload:
    """Transformers' ResNet-50, on 16 images of ImageNet's size."""
    from transformers import ResNetConfig, ResNetForImageClassification

    network = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    return Classifier(network), (torch.randn(16, 3, 224, 224), torch.randint(1000, (16,)))


def bert() -> Workload:
    """Inference with Transformers' BERT-base, on 8 rows of 128 tokens, some of them padding."""
    from transformers import BertConfig, BertModel

    mask = torch.arange(128) < torch.randint(96, 129, (8, 1))
    return BertModel(BertConfig()).eval(), (torch.randint(30522, (8, 128)), mask.long())


def many_words() -> Workload:
    """A small Llama with Llama 3's vocabulary, whose logits would take most of the memory."""
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "num_attention_heads": 8}
    network = from_transformers("llama", "ForCausalLM", vocab_size=128_256, use_cache=False, **sizes)
    return Trained(network, lambda model, ids: model(ids, labels=ids).loss), (torch.randint(128_256, (4, 2048)),)


WORKLOADS = {f.__name__: f for f in (gpt_bytes, gpt_plain, gpt_finetune, mlp_wide)}
ALL = WORKLOADS | {f.__name__: f for f in (resnet50, bert, many_words)} | MODELS
