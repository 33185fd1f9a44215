"""The scikit-learn API: estimators validate parameters, call a trainer and set fitted attributes."""
