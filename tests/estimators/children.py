"""A script: fits in the parent, then predicts and fits in children of every kind."""

import multiprocessing
import warnings

import numpy as np
from joblib import Parallel, delayed, parallel_config
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from ortdata import OrtMLPClassifier, OrtRegressor, layers
from ortdata._runtime import session as _session

warnings.simplefilter("ignore")
X = np.random.RandomState(0).randn(40, 300)
y = (X[:, 0] > 0).astype(int)


def work(estimators):
    found = []
    for each in estimators:
        answer = getattr(each, "predict_proba", each.predict)
        found += [answer(X), clone(each).fit(X, y).predict(X)]
        each.partial_fit(X, y)
        found.append(answer(X))
    return found


def child(estimators, pipe):
    pipe.send(work(estimators))


def most_threads(estimator, X, y):
    """A scorer, which says how many threads the sessions of its process have."""
    estimator.predict(X)
    return max(each.native.get_session_options().intra_op_num_threads for each in _session._live)


def main():
    # The first layer of each is over 1 MB, which joblib hands to its workers read-only.
    model = layers.sequential([layers.Linear(900), layers.Tanh(), layers.Linear(1)], 300, seed=0)
    settings = {"max_iter": 1, "random_state": 0}
    for backend in ("threading", "loky"):
        with parallel_config(backend):
            for each in (OrtMLPClassifier(500, **settings), OrtRegressor(model, **settings)):
                grid = {"tol": [0.1]}
                search = GridSearchCV(each, grid, scoring=most_threads, cv=2, n_jobs=2, refit=False)
                print(backend, search.fit(X, y).best_score_)

    settings["threads"] = 2
    estimators = [OrtMLPClassifier(500, **settings), OrtRegressor(model, **settings)]
    for each in estimators:
        each.fit(X, y).partial_fit(X, y).predict(X)
    found = {"joblib": Parallel(2)([delayed(work)(estimators)])[0]}
    started = {}
    for method in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context(method)
        ours, theirs = context.Pipe()
        process = context.Process(target=child, args=(estimators, theirs))
        process.start()
        theirs.close()
        started[method] = process, ours
    for method, (process, ours) in started.items():
        found[method] = ours.recv()
        process.join()
        assert process.exitcode == 0
    wanted = work(estimators)
    for method, arrays in found.items():
        print(method, all(map(np.array_equal, arrays, wanted)))


if __name__ == "__main__":
    main()
