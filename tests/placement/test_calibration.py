import pytest

from placement.calibration import Timing, Timings, fit_rates
from placement.rates import ATTENTION, Rates, Roofline
from placement.work import attend_work, work_of
from tests.support.specs import make_spec


def feed_forward(**shape):
    return make_spec(1, **shape).layers[0].feed_forward


@pytest.mark.parametrize("gflops", [150.0, 3000.0])
def test_the_fit_recovers_the_rates_behind_the_timings(gflops):
    kernels = {
        "Q4_K": Roofline(40, gflops),
        "F32": Roofline(50, gflops / 3),
        ATTENTION: Roofline(30, gflops / 2),
    }
    truth = Rates(kernels, value_ns=0.2, operation_us=4.0, expert_tile_ns=25.0)

    def timings(work, block):
        return Timings(
            *(Timing(it, it.seconds(truth)) for it in (work(block, n, 2048, "f16") for n in (1, 256)))
        )

    large = {
        name: timings(work_of, feed_forward(hidden=2048, width=4096, weight_type=name))
        for name in ("Q4_K", "F32")
    }
    large[ATTENTION] = timings(attend_work, make_spec(1, heads=16, kv_heads=8).layers[0].attention)
    small = timings(work_of, feed_forward(hidden=512, width=512))
    experts = timings(work_of, feed_forward(hidden=1024, width=512, experts=8, used=8))

    fitted = fit_rates(large, small, experts.one_token)
    for name, roofline in kernels.items():
        assert fitted.kernels[name] == pytest.approx(roofline, rel=0.01)
    assert (fitted.value_ns, fitted.operation_us, fitted.expert_tile_ns) == pytest.approx(
        (0.2, 4, 25), rel=0.05
    )
