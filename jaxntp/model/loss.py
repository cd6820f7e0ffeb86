from jaxntp.model.inference import forward, map_logits, token_losses

__all__ = ["forward", "map_logits", "token_losses"]
