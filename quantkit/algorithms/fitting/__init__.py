"""What GPTQ, the refit and bias correction share: the weights, their rows of data, the solver and the driver."""
