import pytest

from probes.errors import ModelError
from tests.support.specs import make_spec
from tests.support.split_models import SMALL, RandomModel
from tests.support.virtual_gpu import VirtualGpus


@pytest.mark.parametrize(
    ("shape", "limits", "cause"),
    [({"window": 8}, {}, "sliding windows"), ({}, {"kv_type": "q8"}, "q8 KV cache")],
)
def test_what_a_gpu_would_compute_wrongly_is_refused(shape, limits, cause):
    model = RandomModel(make_spec(2, weight_type="F32", **SMALL, **shape))
    with pytest.raises(ModelError, match=f"{cause} only on the CPU; use --gpu-layers 0"):
        model.load("c0000c", VirtualGpus(), **limits)
