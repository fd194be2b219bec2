"""Seeded models and machines whose memory is tight enough for placement to matter."""

import random

from placement.gpu_scratch import DRIVER_BYTES
from placement.request import Request
from placement.spec import tensors_of
from tests.support.specs import GIB, make_gpu, make_hardware, make_spec


def random_case(seed, layers, gpus):
    """A spec, a machine and a request. The cards hold from a little of the model to all of it."""
    pick = random.Random(seed)
    experts = pick.choice([0, 0, 16, 64])
    widths = [512, 768, 1536] if experts else [4096, 8192, 14336, 28672]
    spec = make_spec(
        layers,
        hidden=pick.choice([2048, 4096, 8192]),
        heads=32,
        kv_heads=pick.choice([4, 8, 32]),
        head_size=pick.choice([64, 128]),
        width=pick.choices(widths, k=layers) if pick.random() < 0.2 else pick.choice(widths),
        vocabulary=pick.choice([32000, 128256]),
        experts=experts,
        used=pick.choice([2, 8]),
        weight_type=pick.choice(["Q4_K", "Q4_K", "Q8_0", "F16"]),
        wider_type="Q6_K",
        wider_layers=[layer for layer in range(layers) if pick.random() < 0.5],
        tied=pick.random() < 0.3,
        window=pick.choice([None, None, 1024]),
    )
    model_gib = (
        sum(tensor.packed_bytes for block in spec.parts.values() for tensor in tensors_of(block)) / GIB
    )
    cards = [
        make_gpu(
            DRIVER_BYTES / GIB + 0.3 + model_gib * pick.uniform(0.1, 1.3) / gpus,
            read_gbps=pick.uniform(150, 1000),
            index=index,
            link_gbps=pick.choice([3.0, 12.0, 25.0]),
            latency_us=pick.choice([5.0, 15.0, 100.0]),
        )
        for index in range(gpus)
    ]
    ram_gib = 1 + model_gib * pick.uniform(0.5, 1.2) if pick.random() < 0.3 else 1024
    hardware = make_hardware(
        *cards, ram_gib=ram_gib, cores=pick.choice([4, 16]), read_gbps=pick.uniform(20, 90)
    )
    request = Request(pick.choice([512, 4096, 16384]), kv_type=pick.choice(["f16", "f16", "q8"]))
    return spec, hardware, request
