"""What a device can be asked to do. The decoder lists these once; a device records and replays them.

Strings name buffers of the device's plan. An activation buffer is used from its start, as contiguous
rows of the width that the operation implies. How many rows is read from the step descriptor at each run.
"""

from dataclasses import dataclass

from placement.spec import Attention, Linear, Router, Tensor
from placement.step_layout import Rows


@dataclass(frozen=True)
class Embed:
    """out[t] = scale * table[token_ids[t]]"""

    table: Tensor
    scale: float
    out: str


@dataclass(frozen=True)
class Gather:
    """out[i] = x[index[i]], by `output_rows` for Rows.OUTPUTS and `logit_rows` for Rows.LOGITS."""

    rows: Rows
    x: str
    width: int
    out: str


@dataclass(frozen=True)
class Norm:
    """out = x / sqrt(mean(x * x) + epsilon) * weight"""

    rows: Rows
    x: str
    weight: Tensor
    epsilon: float
    out: str


@dataclass(frozen=True)
class Project:
    """out = scale * linear(x), for each (linear, out) of `targets`."""

    rows: Rows
    x: str
    targets: tuple[tuple[Linear, str], ...]
    scale: float = 1.0


@dataclass(frozen=True)
class Attend:
    """Normalise (where the spec says so) and rotate each query and key head; append keys and values to
    `cache`; then attend causally to the sequence's cached tokens. May overwrite queries and keys."""

    attention: Attention
    rope_index: int  # into the descriptor's rotations
    epsilon: float
    queries: str
    keys: str
    values: str
    cache: str
    out: str


@dataclass(frozen=True)
class Routing:
    """Each row's experts: ids int32 [row][used] and weights float32 [row][used]."""

    router: Router
    ids: str
    weights: str


@dataclass(frozen=True)
class Route:
    """Fill `routing` from `scores` [row][experts]. Of equal scores the lower id wins."""

    rows: Rows
    scores: str
    routing: Routing


@dataclass(frozen=True)
class Gate:
    """out = silu(gate(x)) * up(x). With routing, out has a row for each [row][used expert]."""

    rows: Rows
    x: str
    gate: Linear
    up: Linear
    out: str
    routing: Routing | None = None


@dataclass(frozen=True)
class AddProduct:
    """out += scale * linear(x). With routing, x is as `Gate` left it and each expert adds by its weight."""

    rows: Rows
    x: str
    linear: Linear
    scale: float
    out: str
    routing: Routing | None = None


Operation = Embed | Gather | Norm | Project | Attend | Route | Gate | AddProduct
