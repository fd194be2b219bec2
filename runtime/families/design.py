"""What a family makes of a header: everything about a model but its tensors' types and places."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from placement.spec import Activation, Rope
from runtime.families.settings import Settings
from runtime.families.tensor_names import SAFETENSORS_NAMES, StoredNames

MAX_LAYERS = 1024
MAX_HEAD_SIZE = 4096
MAX_EXPERTS = 4096

Shapes = Mapping[str, tuple[int, ...]]  # of the tensors in a GGUF file


@dataclass(frozen=True)
class Experts:
    count: int
    used: int
    size: int  # rows of one expert's gate
    normalized: bool = True
    dense_layers: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Windows:
    size: int
    sliding: tuple[bool, ...]  # for each layer
    rope: Rope  # of the sliding layers


@dataclass(frozen=True)
class Design:
    layers: int
    hidden_size: int
    feed_forward_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    trained_context: int
    norm_epsilon: float
    rope: Rope
    tied: bool  # the head is the embedding, unless the files hold one of its own
    biased: frozenset[str] = frozenset()  # roles, such as attn_q
    rope_divisors: bool = False
    attention_scale: float | None = None  # by default 1 / sqrt(head_size)
    head_norms: bool = False
    windows: Windows | None = None
    sinks: bool = False
    post_norms: bool = False
    feed_forward_norm: str = "ffn_norm"
    activation: Activation = "silu"
    experts: Experts | None = None
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0


@dataclass(frozen=True)
class Family:
    architecture: str  # general.architecture in GGUF
    classes: Mapping[str, str]  # from model_type in config.json to the class that generates text
    from_gguf: Callable[[Settings, Shapes], Design]  # given the settings under the architecture's name
    from_config: Callable[[Settings], Design]
    # None where the safetensors hold weights in an order that extents cannot describe.
    safetensors_names: StoredNames | None = field(default_factory=lambda: SAFETENSORS_NAMES)
    unused_modules: tuple[str, ...] = ()  # with no effect on text

    def is_unused(self, stored_name: str) -> bool:
        # Old checkpoints saved the rotation's frequencies, which follow from the config.
        return not {"rotary_emb", *self.unused_modules}.isdisjoint(stored_name.split("."))


def periodic_windows(layers: int, period: int) -> tuple[bool, ...]:
    """The last layer of each period sees the whole context."""
    return tuple((layer + 1) % period != 0 for layer in range(layers))
