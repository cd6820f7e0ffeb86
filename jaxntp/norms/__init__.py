"""Weight norms and Lipschitz products for any pytree. Everything here works under jit, vmap and sharding."""

from jaxntp.norms.matrices import distances, frobenius_norms, power_iteration, spectral_norms, stable_ranks
from jaxntp.norms.products import log_layer_factors, log_lipschitz_product, log_spectral_product, rho, tau
from jaxntp.norms.projection import constrain_norms
from jaxntp.norms.transform import read_norms, track_norms

__all__ = [
    "constrain_norms",
    "distances",
    "frobenius_norms",
    "log_layer_factors",
    "log_lipschitz_product",
    "log_spectral_product",
    "power_iteration",
    "read_norms",
    "rho",
    "spectral_norms",
    "stable_ranks",
    "tau",
    "track_norms",
]
