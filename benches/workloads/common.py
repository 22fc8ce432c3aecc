"""Pieces shared by the workloads."""

import math
from random import Random
from typing import Any

import torch
from torch import Tensor

LLAMA_1B = dict(
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=22,
    num_attention_heads=32,
    num_key_value_heads=4,
)
LLAMA_7B = dict(hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32)
LLAMA_VOCAB = 32000


def hf() -> Any:
    """Imports transformers. Its test for packed sequences reads device values; none here are packed."""
    import transformers.masking_utils

    transformers.masking_utils.find_packed_sequence_indices = lambda *_: None
    transformers.logging.set_verbosity_error()
    return transformers


def llama(shape: dict[str, int], **options: Any) -> Any:
    config = hf().LlamaConfig(vocab_size=LLAMA_VOCAB, max_position_embeddings=4096, **shape, **options)
    with torch.device("cuda"):
        return hf().AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def lognormal(rng: Random, median: int, sigma: float, low: int, high: int) -> int:
    return max(low, min(high, int(rng.lognormvariate(math.log(median), sigma))))


def tokens(*shape: int) -> Tensor:
    """A batch of token ids or labels, copied from the host. Values never matter."""
    return torch.zeros(shape, dtype=torch.long).cuda()


def padded_batch(rng: Random, batch: int, median: int, limit: int) -> tuple[Tensor, Tensor]:
    """Token ids and attention mask, padded to the longest of `batch` log-normal lengths."""
    length = max(lognormal(rng, median, 0.7, 16, limit) for _ in range(batch))
    return tokens(batch, length), tokens(batch, length)


def autocast() -> torch.autocast:
    return torch.autocast("cuda", torch.bfloat16)


def update(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()


@torch.no_grad()
def decode(model: Any, ids: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
    """One greedy step. The cache grows by torch.cat. Returns the next ids and the cache."""
    out = model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
    return out.logits[:, -1].float().argmax(-1, keepdim=True), out.past_key_values
