"""Every type of ensemble on one data set, and a plot of error against size. It needs matplotlib."""

from matplotlib.figure import Figure
from sklearn.datasets import make_classification
from sklearn.model_selection import train_test_split

import dask_ensembles as ensembles

N_ESTIMATORS = 150
X, y = make_classification(3000, 25, n_informative=10, n_redundant=5, flip_y=0.05, class_sep=0.8, random_state=0)
X, X_test, y, y_test = train_test_split(X, y, test_size=0.4, random_state=0)

averaging = {
    "bagging": ensembles.BaggingClassifier(n_estimators=N_ESTIMATORS, oob_score=True),
    "random forest": ensembles.RandomForestClassifier(N_ESTIMATORS, oob_score=True),
    "extra trees": ensembles.ExtraTreesClassifier(N_ESTIMATORS, bootstrap=True, oob_score=True),
}
boosting = {
    "gradient boosting": ensembles.GradientBoostingClassifier(N_ESTIMATORS, learning_rate=0.1, max_depth=5),
    "AdaBoost": ensembles.AdaBoostClassifier(N_ESTIMATORS, max_depth=3),
}
members = [boosting["gradient boosting"], ensembles.ExtraTreesClassifier(N_ESTIMATORS)]
composite = {
    "voting": ensembles.VotingClassifier(members, voting="soft"),
    "stacking": ensembles.StackingClassifier(members, cv=3),
}

figure = Figure(figsize=(8, 5), layout="tight")
axes = figure.subplots()
for index, (name, model) in enumerate((averaging | boosting | composite).items()):
    model.set_params(random_state=0).fit(X, y)
    error, color = 1 - model.score(X_test, y_test), f"C{index}"
    print(f"{name:<18} test error {error:.3f}")
    if name in averaging:
        axes.plot(*model.oob_curve_.T, color=color, label=f"{name}, out of bag")
    elif name in boosting:
        errors = [(labels != y_test).mean() for labels in model.staged_predict(X_test)]
        axes.plot(range(1, len(errors) + 1), errors, color=color, label=f"{name}, test")
    else:
        axes.axhline(error, color=color, linestyle=":", label=f"{name}, test")

# An isolation forest has no target. Here it flags the test rows that are least like the training rows.
flagged = ensembles.IsolationForest(contamination=0.05, random_state=0).fit(X).predict(X_test) == -1
print(f"{'isolation forest':<18} flags {flagged.mean():.1%} of the test rows")

axes.set(xscale="log", xlabel="trees", ylabel="error rate")
axes.legend()
figure.savefig("ensembles.png")
print("Wrote ensembles.png")
