"""Li et al.'s (2025) formulas, sound Lipschitz bounds, estimators and intervals, in float64 on the host.

docs/theory.md maps each numbered result to its function, and says which of them hold.
"""

from jaxntp.bounds.betting import mean_interval
from jaxntp.bounds.covering import (
    log_block_lipschitz,
    log_cover_attention,
    log_cover_block,
    log_cover_linear,
    log_cover_stack,
    log_output_growth,
)
from jaxntp.bounds.estimators import estimate_discrepancy, estimate_mixing, estimate_rademacher
from jaxntp.bounds.lipschitz import (
    attention_lipschitz,
    attention_norms,
    log_sound_lipschitz,
    mlp_lipschitz,
    swiglu_lipschitz,
)
from jaxntp.bounds.risk import (
    decomposed_excess_risk,
    excess_risk,
    independent_excess_risk,
    log_rate_shapes,
    mixing_constant,
    rademacher_learner,
    rademacher_predictor,
    tau,
    transformer_excess_risk,
)
from jaxntp.bounds.setting import Setting

__all__ = [
    "Setting",
    "attention_lipschitz",
    "attention_norms",
    "decomposed_excess_risk",
    "estimate_discrepancy",
    "estimate_mixing",
    "estimate_rademacher",
    "excess_risk",
    "independent_excess_risk",
    "log_block_lipschitz",
    "log_cover_attention",
    "log_cover_block",
    "log_cover_linear",
    "log_cover_stack",
    "log_output_growth",
    "log_rate_shapes",
    "log_sound_lipschitz",
    "mean_interval",
    "mixing_constant",
    "mlp_lipschitz",
    "rademacher_learner",
    "rademacher_predictor",
    "swiglu_lipschitz",
    "tau",
    "transformer_excess_risk",
]
