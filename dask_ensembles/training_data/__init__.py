"""Training rows as binned blocks on the workers, and cross-validation folds over them."""
