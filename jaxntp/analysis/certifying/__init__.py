"""`jaxntp certify`: compress a run's model, score what is decoded, and bound its risk."""
