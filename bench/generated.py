"""Writes GGUF files of real shapes with random weights, for timing models that are too big to download.

python -m bench.generated llama-3.1-8b Q4_K_M model.gguf [--layers N]

QUANT is a mix as llama.cpp names them, or ALL_ and a type, such as ALL_IQ3_S, for that type throughout.
"""

import argparse
from dataclasses import replace
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from offload.shapes import shape_spec
from placement.spec import ModelSpec, Tensor, tensors_of
from placement.weight_types import WEIGHT_TYPES, WeightType
from runtime.packing.gguf_blocks import describe

_POOL_WEIGHTS = 1 << 20  # a matrix is drawn from the blocks of this many weights


def write_model(shape_name: str, quant: str, path: Path, layers: int | None = None) -> Path:
    spec = shape_spec(shape_name, "F16" if quant.startswith("ALL_") else quant)
    spec = replace(spec, layers=spec.layers[:layers])
    tensors = list(dict.fromkeys(tensor for block in spec.parts.values() for tensor in tensors_of(block)))
    if quant.startswith("ALL_"):
        tensors = [replace(it, type=quant[4:]) if it.type == "F16" else it for it in tensors]
    tensors = [replace(tensor, type="F32") if tensor.is_vector else tensor for tensor in tensors]
    writer = gguf.GGUFWriter(path, spec.architecture)
    _add_settings(writer, spec)
    _add_vocabulary(writer, spec.vocabulary)
    for tensor in tensors:
        shape = (*tensor.shape[:-1], tensor.weight_type.file_row_bytes(tensor.columns))
        kind = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for tensor in tensors:
        writer.write_tensor_data(_weights(tensor, random))
    writer.close()
    return path


def _add_settings(writer: gguf.GGUFWriter, spec: ModelSpec) -> None:
    attention, feed_forward = spec.layers[0].attention, spec.layers[0].feed_forward
    frequencies = attention.rope.frequencies
    writer.add_name(f"{spec.name}, generated")
    writer.add_block_count(len(spec.layers))
    writer.add_context_length(spec.trained_context)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(feed_forward.gate.weight.rows)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_key_length(attention.head_size)
    writer.add_value_length(attention.head_size)
    writer.add_rope_freq_base(frequencies[1] ** -len(frequencies))
    writer.add_layer_norm_rms_eps(spec.norm_epsilon)
    if feed_forward.router:
        writer.add_expert_count(feed_forward.gate.weight.experts)
        writer.add_expert_used_count(feed_forward.router.used)
        writer.add_expert_feed_forward_length(feed_forward.gate.weight.rows)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Single bytes, one merge, and filler."""
    tokens = ["<|end|>", *sorted(ByteLevel.alphabet()), "th"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"t{index}" for index in range(len(tokens), size)])
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (size - 1))
    writer.add_token_merges(["t h"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)


def _weights(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    if tensor.is_vector:
        return np.full(tensor.shape, "norm" in tensor.name, np.float32)
    pool = _pool(tensor.type, tensor.columns)
    return pool[random.integers(len(pool), size=tensor.elements * len(pool) // _POOL_WEIGHTS, dtype=np.int32)]


@cache
def _pool(type_name: str, columns: int) -> np.ndarray:
    kind, random, spread = WEIGHT_TYPES[type_name], np.random.default_rng(columns), columns**-0.5
    if kind.quantized:
        return random_blocks(kind, _POOL_WEIGHTS // kind.block, spread, random)
    values = random.normal(0, spread, (_POOL_WEIGHTS // 32, 32)).astype(np.float32)
    return gguf.quantize(values, gguf.GGMLQuantizationType[type_name]).view(np.uint8)


def random_blocks(kind: WeightType, count: int, spread: float, random: np.random.Generator) -> np.ndarray:
    """GGUF blocks of random bits, with factors that give the weights a mean of 0 and about this spread."""
    bits, block = random.integers(2, size=(count, 8 * kind.file_block_bytes), dtype=np.uint8), describe(kind)

    def with_factors(factor: float, min_factor: float) -> np.ndarray:
        for places, value in ((block.factor, factor), (block.min_factor, min_factor)):
            exponent = 128 + round(np.log2(value)) if len(places) == 8 else 0
            stored = exponent or int(np.float16(value).view(np.uint16))
            for index, place in enumerate(places):
                bits[:, max(place, ~place)] = (stored >> index & 1) ^ (place < 0)
        return np.packbits(bits, axis=1, bitorder="little")

    def values(factor: float, min_factor: float) -> np.ndarray:
        return gguf.dequantize(with_factors(factor, min_factor), gguf.GGMLQuantizationType[kind.name])

    min_factor = -values(1, 0).mean() / values(0, 1).mean() if kind.has_min else 0
    factor = spread / values(1, min_factor).std()
    return with_factors(factor, factor * min_factor)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("quant")
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int)
    arguments = parser.parse_args()
    write_model(arguments.shape, arguments.quant.upper(), arguments.path, arguments.layers)
