"""Comparisons of Triton's attention and delta rule with float64. Each takes a torch device first."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from placement.memory import kv_buffer
from placement.plan import PAGE_TOKENS
from placement.spec import EMBEDDING, DeltaRule, Latent, Linear, Rope, Tensor
from runtime.gpu.torch_pages import keys_and_values
from runtime.operations import Attend, Recur
from runtime.step import Span
from tests.support.specs import make_spec
from tests.support.triton_cases import FLOAT32, LIMITS, Rig, assert_close

STALE = 1 << 30  # a page that it would crash to read


def _rig_with(device, mixer, **limits):
    spec = make_spec(2)
    return Rig(
        device, replace(spec, layers=(spec.layers[0], replace(spec.layers[1], attention=mixer))), **limits
    )


def _rotated(rows, positions, rope, factors):
    rows = rows.clone() if factors is None else torch.rms_norm(rows, factors.shape, factors, 1e-5)
    pairs = len(rope.frequencies)
    first = torch.arange(pairs) * (2 if rope.interleaved else 1)
    second = first + (1 if rope.interleaved else pairs)
    angles = positions[:, None, None] * torch.tensor(rope.frequencies, dtype=torch.float64)
    turned = torch.complex(rows[..., first], rows[..., second]) * rope.magnitude * torch.exp(1j * angles)
    rows[..., first], rows[..., second] = turned.real, turned.imag
    return rows


def _attended(block, queries, latent_queries, keys, values, positions, sinks):
    """Keys and values are [kv head, token, dimension], and the rest [token, head, dimension]."""
    keys, values = (it.double().repeat_interleave(block.heads // block.kv_heads, 0) for it in (keys, values))
    scores = queries.transpose(0, 1) @ keys.mT
    if block.latent:
        scores += latent_queries.transpose(0, 1) @ values.mT
    distance = positions[:, None] - torch.arange(keys.shape[1])
    scores = (scores * block.scale).masked_fill(
        (distance < 0) | (distance >= (block.window or STALE)), -torch.inf
    )
    shares = torch.cat([scores, sinks[:, None, None].expand(-1, len(positions), 1)], 2).softmax(2)
    return (shares[..., :-1] @ values).transpose(0, 1)


def attend(
    device, steps, heads=4, kv_heads=2, size=32, pairs=8, interleaved=False, normed=False, window=None,
    sinks=False, latent=0, kv_type="f16", shared=False, query_size=1.0, spread=False,
):  # fmt: skip
    """Each step lists how many tokens each of three sequences gains. Their pages are shuffled.

    The pages are held against those of the torch kernels, and the result against what the pages hold.
    """
    block = replace(
        make_spec(1, heads=heads, kv_heads=kv_heads, head_size=size).layers[0].attention,
        rope=Rope(tuple(100 ** (-pair / pairs) for pair in range(pairs)), interleaved, magnitude=1.1),
        scale=(size + latent) ** -0.5 / query_size,
        window=window,
        latent=Latent(None, Tensor("key_up", "F32", (heads, latent, 8)), None) if latent else None,
    )
    rig, value_size = _rig_with(device, block, kv_type=kv_type), block.value_size
    vectors = {"query_norm": None, "key_norm": None, "sinks": torch.full((heads,), -torch.inf)}
    for name in ["query_norm", "key_norm"] * normed + ["sinks"] * sinks:
        tensor, vectors[name] = rig.vector(name, heads if name == "sinks" else size)
        block = replace(block, **{name: tensor})
    buffer = kv_buffer(EMBEDDING, replace(block, window=None), rig.limits)
    twin = torch.full((buffer.size_bytes,), 255, dtype=torch.uint8).view(getattr(torch, buffer.dtype))
    rig.tensors["kv"] = twin.to(device, copy=True)
    operation = Attend(block, 1, 1e-5, "queries", "keys", "values", "kv", "out", "latent" if latent else None)
    tables, lengths = torch.tensor(rig.random.permutation(LIMITS.pages).reshape(3, -1)), [0, 0, 0]

    for gains in steps:
        tokens, spans, runs = sum(gains), [], []
        queries = query_size * rig.normal(tokens, heads, size)
        latent_queries = rig.put("latent", query_size * rig.normal(tokens, heads, latent))
        keys, values = (
            rig.put("keys", rig.normal(tokens, kv_heads, size)),
            rig.normal(tokens, kv_heads, value_size),
        )
        if spread:  # over every exponent of fp8, with ties, edges and a block of zeros
            values *= 2.0 ** torch.tensor(rig.random.integers(-14, 11, values.shape))
            values[:, :, :8] = torch.tensor([2**-10, 3 * 2**-10, 17, 19, -464, 6e4, 0, 2**-6])
            values[0, 0] = 0
        rig.put("values", values)
        for index in np.flatnonzero(gains):
            start, lengths[index] = lengths[index], lengths[index] + gains[index]
            own, positions = (
                slice(sum(gains[:index]), sum(gains[: index + 1])),
                torch.arange(start, lengths[index]),
            )
            pages = tables[index, : positions[-1] // PAGE_TOKENS + 1]
            runs.append((own, positions, pages))
            gained = _rotated(keys[own], positions, block.rope, vectors["key_norm"]).float(), values[own]
            for half, rows in zip(keys_and_values(twin, block, kv_type), gained, strict=True):
                half.write(rows, pages[positions // PAGE_TOKENS], positions % PAGE_TOKENS)
            stale = max(0, start - window + 1) // PAGE_TOKENS if window else 0
            seen = [STALE] * stale + pages[stale:].tolist()
            spans.append(Span([0] * gains[index], start, [STALE] * len(seen) if window else seen, 0, seen))
        rig.step.describe(spans)
        for launched in [operation] + [replace(operation, keys=None, values=None)] * shared:
            rig.put("queries", queries)
            rig.put("out", torch.full((tokens, heads, value_size), torch.nan))
            rig.launch(launched, tokens, tokens + 1)
            rig.tensors["keys"].fill_(torch.nan)

        expected = []
        for own, positions, pages in runs:
            held, wanted = (
                [half.read(pages)[:, : positions[-1] + 1] for half in keys_and_values(cache, block, kv_type)]
                for cache in (rig.tensors["kv"].cpu(), twin)
            )
            assert torch.equal(held[1], wanted[1])
            assert (held[0] != wanted[0]).float().mean() < 0.01  # a rotation in float32 tips some
            assert_close(held[0], wanted[0], 1e-2 if kv_type == "f16" else 1)
            turned = _rotated(queries[own].double(), positions, block.rope, vectors["query_norm"])
            expected.append(_attended(block, turned, latent_queries[own], *held, positions, vectors["sinks"]))
        rig.expect("out", torch.cat(expected), 1.5e-2)


def recur(device, steps, heads=2, key_heads=1, key_size=16, value_size=32, tiled=False, taps=4, alike=False):
    """A step lists each sequence's (count of tokens, source slot, {token: target slot}).

    With `alike`, keys hardly differ and nothing fades, which is hardest for the inverse of a chunk.
    """
    channels, matrix_floats = 2 * key_heads * key_size + heads * value_size, heads * key_size * value_size
    sizes = {"convolution": taps * channels, "decay_bias": heads, "decay_scale": heads}
    rule = DeltaRule(
        None, Linear(Tensor("weight", "F32", (channels, 8))), *[None] * 4,
        *(Tensor(name, "F32", (size,)) for name, size in sizes.items()),
        None, heads, key_heads, key_size, value_size, tiled,
    )  # fmt: skip
    rig = _rig_with(device, rule)
    weights, bias = rig.vector("convolution", taps * channels)[1], rig.vector("decay_bias", heads)[1]
    scale = rig.put("decay_scale", -torch.logspace(-2, 1, heads) * (1e-4 if alike else 1))
    state = rig.put("state", torch.full((6, rule.state_floats), torch.nan))
    own_keys = torch.arange(heads) % key_heads if tiled else torch.arange(heads) // (heads // key_heads)
    tolerance = 4 * FLOAT32

    for runs in steps:
        tokens, expected = sum(count for count, _, _ in runs), []
        inputs = rig.put("inputs", rig.normal(tokens, channels) * (0.05 if alike else 1) + alike)
        decays = rig.put("decays", rig.normal(tokens, heads) * torch.logspace(0, 1.2, heads))
        strengths = rig.put("strengths", rig.normal(tokens, heads) + 5 * alike)
        rig.put("convolved", torch.full((tokens, channels), torch.nan))
        rig.put("out", torch.full((tokens, heads, value_size), torch.nan))
        for count, source, targets in runs:
            before = state[source].clone() if source >= 0 else torch.zeros(rule.state_floats).double()
            matrix, recent = before[:matrix_floats].view(heads, key_size, -1), before[matrix_floats:]
            for offset in range(count):
                token = len(expected)
                recent = torch.cat([recent, inputs[token]])
                mixed, recent = functional.silu((recent * weights).view(taps, -1).sum(0)), recent[channels:]
                pair = mixed[: 2 * key_heads * key_size].view(2, key_heads, 1, key_size)[:, own_keys]
                query, key = pair * (pair.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
                matrix = matrix * (scale * functional.softplus(decays[token] + bias)).exp()[:, None, None]
                surprise = mixed[-heads * value_size :].view(heads, 1, -1) - key @ matrix
                matrix = matrix + key.mT * surprise * strengths[token].sigmoid()[:, None, None]
                expected.append((query @ matrix)[:, 0] * key_size**-0.5)
                if offset in targets:
                    state[targets[offset]] = torch.cat([matrix.flatten(), recent])
        rig.step.describe(
            [
                Span([0] * count, 0, [0], 0, None, source, [targets.get(it, -1) for it in range(count)])
                for count, source, targets in runs
            ]
        )
        rig.launch(
            Recur(rule, 1e-6, "inputs", "decays", "strengths", "convolved", "state", "out"),
            tokens,
            tokens + 1,
        )
        tolerance = 4e-2 if tokens >= 16 else tolerance  # from the first use of tensor cores
        rig.expect("out", torch.stack(expected), tolerance)
        actual, saved = rig.tensors["state"][: len(state)].cpu(), ~state[:, 0].isnan()
        assert actual[~saved].isnan().all()
        assert_close(actual[saved, :matrix_floats], state[saved, :matrix_floats], tolerance)
        assert torch.equal(actual[saved, matrix_floats:].double(), state[saved, matrix_floats:])
