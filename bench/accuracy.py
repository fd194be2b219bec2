"""How far offload and llama.cpp are from float32 on the same weights, on real text.

python -m bench.accuracy MODEL.gguf [MORE.gguf ...] [--tokens N]

The reference is transformers in float32, on the file's weights as the gguf package dequantizes them.
"""

import argparse
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

import offload
from bench.text import PROSE


def divergence(reference: np.ndarray, logits: np.ndarray) -> float:
    """Mean KL divergence in nats."""
    wanted, got = (torch.from_numpy(it).log_softmax(-1) for it in (reference, logits))
    return float((wanted.exp() * (wanted - got)).sum(-1).mean())


def reference_model(path: Path, repository: str | None) -> transformers.PreTrainedModel:
    if repository is None:
        return transformers.AutoModelForCausalLM.from_pretrained(
            path.parent, gguf_file=path.name, dtype=torch.float32
        )
    # transformers cannot read a Granite MoE file, so its weights go into the original model.
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).requires_grad_(
        False
    )
    stored = {
        it.name: torch.tensor(gguf.dequantize(it.data, it.tensor_type))
        for it in gguf.GGUFReader(path).tensors
    }
    model.model.embed_tokens.weight.copy_(stored["token_embd.weight"])
    for index, layer in enumerate(model.model.layers):
        own = {
            name.split(".")[2]: value for name, value in stored.items() if name.startswith(f"blk.{index}.")
        }
        for role, linear in zip(("q", "k", "v", "output"), layer.self_attn.children(), strict=True):
            rows = own[f"attn_{role}"]
            if role in "qk":  # from rotated neighbours back to rotated halves
                rows = (
                    rows.view(-1, layer.self_attn.head_dim // 2, 2, rows.shape[1])
                    .transpose(1, 2)
                    .reshape_as(rows)
                )
            linear.weight.copy_(rows)
        layer.block_sparse_moe.experts.gate_up_proj.copy_(
            torch.cat([own["ffn_gate_exps"], own["ffn_up_exps"]], 1)
        )
        layer.block_sparse_moe.experts.down_proj.copy_(own["ffn_down_exps"])
    return model


def main() -> None:
    from bench.peer import Peer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument(
        "--granite-moe", metavar="REPOSITORY", help="the checkpoint that such a file came from"
    )
    arguments = parser.parse_args()
    print("| Model | offload, KL | llama.cpp | llama.cpp, flash attention |\n|---|---|---|---|")
    for path in arguments.models:
        with offload.load(path, context=arguments.tokens, gpu_layers=0) as model:
            ids, threads = model.tokenize(PROSE)[: arguments.tokens], model.plan.limits.threads
            results = [model.logits(ids)]
        for flash in (False, True):
            with closing(Peer(path, arguments.tokens, threads, flash, logits_all=True)) as peer:
                results.append(peer.logits(ids))
        with torch.no_grad():
            reference = reference_model(path, arguments.granite_moe)(torch.tensor([ids])).logits[0].numpy()
        print(f"| {path.stem} |", *(f"{divergence(reference, it):.2g} |" for it in results), flush=True)


if __name__ == "__main__":
    main()
