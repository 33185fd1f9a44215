"""With no cluster: a pandas frame, scikit-learn's tools, and a saved model."""

import tempfile
from pathlib import Path

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV, train_test_split

from dask_ensembles import GradientBoostingClassifier, load

X, X_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True, as_frame=True), random_state=0)
search = GridSearchCV(GradientBoostingClassifier(), {"max_depth": [2, 4]}, cv=3, scoring="neg_log_loss").fit(X, y)

with tempfile.TemporaryDirectory() as directory:
    search.best_estimator_.save(Path(directory, "tumours.dens"))
    print(load(Path(directory, "tumours.dens")).evaluate(X_test, y_test))
