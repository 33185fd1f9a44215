"""Maps each model type, as users name it, to the prefix of its estimator class names."""

TREE_MODEL_TYPES = {
    "boosting": "GradientBoosting",
    "forest": "RandomForest",
    "extra-trees": "ExtraTrees",
    "bagging": "Bagging",
    "adaboost": "AdaBoost",
}
MODEL_TYPES = TREE_MODEL_TYPES | {"voting": "Voting", "stacking": "Stacking"}
