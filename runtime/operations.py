"""What a device can be asked to do. The decoder lists these once; a device records and replays them.

Strings name buffers of the device's plan. An activation buffer is used from its start, as contiguous
rows of the width that the operation implies. How many rows is read from the step descriptor at each run.

    silu(x) = x * sigmoid(x)
    gelu_tanh(x) = x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))
    softplus(x) = log(1 + exp(x)), or x where x > 20
"""

from dataclasses import dataclass
from typing import Literal

from placement.spec import Activation, Attention, DeltaRule, Linear, Router, Tensor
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
    """out = x / sqrt(mean(x * x) + epsilon) * weight, or out += that. Without `add`, out may be x."""

    rows: Rows
    x: str
    weight: Tensor
    epsilon: float
    out: str
    heads: int = 1  # a row is this many runs of the weight's length, each normalised alone
    add: bool = False


Function = Literal["identity", "sigmoid", "tanh", "silu", "gelu_tanh"]


@dataclass(frozen=True)
class Activate:
    """out[r][i] = function(x[r][i]) * times[r][i] * scale * factor[0]. Out may be x or times."""

    rows: Rows
    x: str
    function: Function
    width: int
    out: str
    times: str | None = None
    scale: float = 1.0
    factor: Tensor | None = None
    broadcast: bool = False  # x has one value a row, which stands for every i


@dataclass(frozen=True)
class Project:
    """out = scale * linear(x), for each (linear, out) of `targets`."""

    rows: Rows
    x: str
    targets: tuple[tuple[Linear, str], ...]
    scale: float = 1.0


@dataclass(frozen=True)
class ProjectHeads:
    """out[t][h] = weight[h] @ x[t][h] for every token, where weight is a stack (heads, rows, columns)."""

    x: str
    weight: Tensor
    out: str


@dataclass(frozen=True)
class Attend:
    """Normalise (by query_norm and key_norm, where present) and rotate each query and key head; append keys
    and values to `cache`; then attend causally to the sequence's tokens. May overwrite queries and keys.

    Queries and keys have head_size values a head; values, latent queries and out have value_size.

        score = scale * (query . key + latent_query . value)
        out = sum(exp(score) * value) / (sum(exp(score)) + exp(sinks[head]))

    With a window, the token at position p sees positions p - window + 1 to p, and pages are found through
    `window_tables`; pages wholly before those positions must not be read. The block's other fields, such as
    gate and value_norm, are the business of other operations.
    """

    attention: Attention
    rope_index: int  # into the descriptor's rotations
    epsilon: float
    queries: str
    keys: str | None  # None, like values, where another layer has appended this step's tokens already
    values: str | None
    cache: str
    out: str
    latent_queries: str | None = None  # exactly where the block is latent, and value_size is not head_size


@dataclass(frozen=True)
class Recur:
    """The gated delta rule after its convolution. For each token t of a sequence in order, and each head h:

        q, k, v = silu(sum(convolution[j] * inputs[t - (taps - 1) + j] for j in range(taps)))
        q = q / sqrt(sum(q * q) + epsilon) / sqrt(key_size)    # q and k are those of h's key head
        k = k / sqrt(sum(k * k) + epsilon)
        S = S * exp(decay_scale[h] * softplus(decays[t][h] + decay_bias[h]))    # S is [key_size][value_size]
        S = S + outer(k, (v - k @ S) * sigmoid(strengths[t][h]))
        out[t][h] = q @ S

    `state` is float32 [slot][DeltaRule.state_floats]: every S, then the earlier inputs, oldest first. A
    sequence starts from the slot `state_sources` names, and a token with a slot in `state_targets` leaves its
    state there. That slot may be its own sequence's source, but never another's in the same step.
    """

    rule: DeltaRule
    epsilon: float
    inputs: str
    decays: str
    strengths: str
    convolved: str  # as large as inputs, for the kernels' own use
    state: str
    out: str


@dataclass(frozen=True)
class Routing:
    """Each row's experts: ids int32 [row][used] and weights float32 [row][used]."""

    router: Router
    ids: str
    weights: str


@dataclass(frozen=True)
class Route:
    """Fill `routing` from `scores` [row][experts]: ids by falling merit, of equals the lower first.

        share = sigmoid(scores) or softmax(scores)
        merit = share + choice_bias with sigmoid, otherwise scores
        weights = share[ids] / (sum(share[ids]) + 1e-20 if normalized else 1) * expert_scales[ids]

    With groups, the experts form that many equal runs, and only those of the `groups_used` best runs can be
    chosen. A run's merit is the sum of its two highest. The router's scale and norm are not applied here.
    """

    rows: Rows
    scores: str
    routing: Routing


@dataclass(frozen=True)
class Gate:
    """out = activation(gate(x)) * up(x). With routing, out has a row for each [row][used expert].

    clamped_swiglu is g * sigmoid(1.702 * g) * (u + 1), with g = min(gate(x), 7) and u = clip(up(x), -7, 7).
    The bias of a stack is [expert][row], here and in `AddProduct`.
    """

    rows: Rows
    x: str
    gate: Linear
    up: Linear
    out: str
    routing: Routing | None = None
    activation: Activation = "silu"


@dataclass(frozen=True)
class AddProduct:
    """out += scale * linear(x). With routing, x is as `Gate` left it and each expert adds by its weight."""

    rows: Rows
    x: str
    linear: Linear
    scale: float
    out: str
    routing: Routing | None = None


Operation = (
    Embed | Gather | Norm | Activate | Project | ProjectHeads | Attend | Recur | Route | Gate | AddProduct
)
