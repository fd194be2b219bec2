"""Model specs and machines made from a few numbers, without files."""

from placement.spec import Attention, FeedForward, Head, Layer, Linear, ModelSpec, Rope, Router, Tensor
from probes.hardware import Cpu, Gpu, Hardware

GIB = 1 << 30


def make_spec(
    layers=4,
    hidden=256,
    heads=4,
    kv_heads=2,
    head_size=64,
    width=512,
    vocabulary=1024,
    experts=0,
    used=2,
    weight_type="Q4_K",
    wider_type=None,
    wider_layers=(),
    tied=False,
    window=None,
    full_every=2,
    trained_context=32768,
    name="model",
):
    """`width` is the feed-forward's, or a list with one for each layer.

    `wider_type` is that of the head, and of value and down in `wider_layers`. With a `window`, one layer in
    `full_every` attends to everything.
    """
    rope = Rope(tuple(10000 ** (-2 * pair / head_size) for pair in range(head_size // 2)), interleaved=False)

    def linear(tensor_name, *shape, kind=weight_type):
        return Linear(Tensor(tensor_name, kind, shape))

    def norm(tensor_name):
        return Tensor(tensor_name, "F32", (hidden,))

    def layer(index):
        wide = wider_type if index in wider_layers else weight_type
        inner, stack = width if isinstance(width, int) else width[index], (experts,) if experts else ()
        attention = Attention(
            norm(f"{index}.attention_norm"),
            linear(f"{index}.query", heads * head_size, hidden),
            linear(f"{index}.key", kv_heads * head_size, hidden),
            linear(f"{index}.value", kv_heads * head_size, hidden, kind=wide),
            linear(f"{index}.output", hidden, heads * head_size),
            heads,
            kv_heads,
            head_size,
            head_size**-0.5,
            rope,
            window=window if (index + 1) % full_every else None,
        )
        router = (
            Router(linear(f"{index}.router", experts, hidden, kind="F32"), used, True) if experts else None
        )
        feed_forward = FeedForward(
            norm(f"{index}.norm"),
            linear(f"{index}.gate", *stack, inner, hidden),
            linear(f"{index}.up", *stack, inner, hidden),
            linear(f"{index}.down", *stack, hidden, inner, kind=wide),
            router=router,
        )
        return Layer(attention, feed_forward)

    output = linear("output", vocabulary, hidden, kind=wider_type or weight_type)
    embedding = output.weight if tied else Tensor("embedding", weight_type, (vocabulary, hidden))
    head = Head(norm("output_norm"), output)
    return ModelSpec(name, "llama", trained_context, 1e-5, embedding, tuple(map(layer, range(layers))), head)


def q4_k_m(layers, **shape):
    """Typed as llama.cpp's Q4_K_M: Q6_K in the outer eighths of the layers and every third between."""
    eighth = layers // 8
    wider = [i for i in range(layers) if i < eighth or i >= 7 * layers // 8 or (i - eighth) % 3 == 2]
    return make_spec(layers, wider_type="Q6_K", wider_layers=wider, **{"head_size": 128, **shape})


# Shapes from each model's config.json.
LLAMA3_8B = q4_k_m(32, hidden=4096, heads=32, kv_heads=8, width=14336, vocabulary=128256)
QWEN25_14B = q4_k_m(48, hidden=5120, heads=40, kv_heads=8, width=13824, vocabulary=152064)
QWEN3_32B = q4_k_m(64, hidden=5120, heads=64, kv_heads=8, width=25600, vocabulary=151936)
QWEN3_30B_A3B = q4_k_m(
    48, hidden=2048, heads=32, kv_heads=4, width=768, vocabulary=151936, experts=128, used=8
)
QWEN3_235B = q4_k_m(94, hidden=4096, heads=64, kv_heads=4, width=1536, vocabulary=151936, experts=128, used=8)
GEMMA3_27B = q4_k_m(
    62,
    hidden=5376,
    heads=32,
    kv_heads=16,
    width=21504,
    vocabulary=262208,
    tied=True,
    window=1024,
    full_every=6,
)
GPT_OSS_20B = make_spec(
    24, 2880, 64, 8, 64, 2880, 201088, experts=32, used=4, weight_type="MXFP4", wider_type="Q8_0", window=128
)


def make_gpu(gib=8, read_gbps=400.0, index=0, link_gbps=12.0, **fields):
    figures = {"half_gflops": 100 * read_gbps, "latency_us": 10.0, "free_bytes": int(gib * GIB)} | fields
    links = {"upload_gbps": link_gbps, "download_gbps": link_gbps}
    return Gpu(f"cuda:{index}", "card", int(gib * GIB), read_gbps=read_gbps, **links, **figures)


def make_hardware(*gpus, ram_gib=64, cores=8, read_gbps=45.0, core_gflops=80.0):
    """`read_gbps` is a curve of (threads, bandwidth), or the bandwidth of all cores."""
    if not isinstance(read_gbps, tuple):
        read_gbps = tuple({1: read_gbps / 2, cores: read_gbps}.items())
    ram_bytes = int(ram_gib * GIB)
    return Hardware(
        "machine", Cpu("cpu", cores, ("avx2",), read_gbps, core_gflops, ram_bytes, ram_bytes), gpus
    )
