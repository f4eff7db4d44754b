"""Mixtral's balancing loss and an expert without tokens, with each dimension of the experts split."""

import sys

import torch
from support.torch_models import check_gradients, mixtral

import shardwright as sw

(device,) = sys.argv[1:] or ["numpy"]
torch.manual_seed(0)
model, batch = mixtral(output_router_logits=True, router_aux_loss_coef=1.0)
check_gradients(model, batch, plan="data", device=device)
check_gradients(
    model, batch, plan={"expert": sw.world_size(), "dispatch": "all-to-all"}, micro_batches=2, device=device
)
padded = batch | {"attention_mask": torch.ones_like(batch["input_ids"]).tril(4)}
check_gradients(model, padded, plan={"pipeline": min(sw.world_size(), 2)}, micro_batches=3, device=device)

model, batch = mixtral(num_experts_per_tok=1)
with torch.no_grad():  # every token's first feature is large, and only expert 0 likes that
    model.model.embed_tokens.weight[:, 0] = 1
    for layer in model.model.layers:
        layer.mlp.gate.weight[0, 0] = 1
assert all((scores.argmax(-1) == 0).all() for scores in model(**batch, output_router_logits=True).router_logits)
check_gradients(model, batch, shard={"*.experts.down_proj": (sw.world_size(), 1, 1)}, device=device)
check_gradients(model, batch, plan="fsdp", micro_batches=2, device=device)
check_gradients(*mixtral(), shard={"*.experts.down_proj": (1, 1, sw.world_size())}, device=device)
print("done")
