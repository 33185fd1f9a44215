import pytest
from sklearn.datasets import make_classification
from sklearn.model_selection import train_test_split


@pytest.fixture(params=["in process", pytest.param("on a cluster", marks=pytest.mark.slow)])
def fit_location(request):
    """Run in process or on a cluster, and return the text that the fit's first note must contain."""
    if request.param == "in process":
        return "in this process"
    request.getfixturevalue("client")
    return "on the cluster"


@pytest.fixture(scope="session")
def reference_split():
    """Return a train-test split of a synthetic problem with known reference error rates."""
    X, y = make_classification(3000, 25, n_informative=10, n_redundant=5, flip_y=0.05, class_sep=0.8, random_state=0)
    return train_test_split(X, y, test_size=0.4, random_state=0)
