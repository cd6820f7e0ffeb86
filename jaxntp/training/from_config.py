from jaxntp.training.step import abstract_state, init_state, loss_and_gradient, make_step, starting_params

__all__ = ["abstract_state", "init_state", "loss_and_gradient", "make_step", "starting_params"]
