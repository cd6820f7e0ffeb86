"""`jaxntp sweep`: many runs over seeds, and how their gaps scale."""
