"""A scan's time step, as a device function. `ScanParams` describes it."""

import triton
import triton.language as tl


@triton.jit
def time_step(biased: tl.tensor, dt_min: tl.tensor, dt_max: tl.tensor) -> tl.tensor:
    # Softplus is max(x, 0) + log(1 + e). Adding 1 would round a small `e`, so that has a series.
    e = tl.exp(-tl.abs(biased))
    log1p = tl.where(e < 0.01, e * (1 - e * (0.5 - e * (1 / 3))), tl.log(1 + e))
    dt = tl.where(biased < 0, 0.0, biased) + log1p
    return tl.where(dt < dt_min, dt_min, tl.where(dt > dt_max, dt_max, dt))  # NaN stays NaN
