"""Loss functions: their baselines, gradients, hessians and values."""
