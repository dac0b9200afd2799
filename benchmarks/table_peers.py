"""Our table estimators and what a user would pick instead, each with its defaults."""

import pandas as pd
from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from ortdata import OrtTableClassifier, OrtTableRegressor


def _texts(X: pd.DataFrame) -> list[str]:
    return list(X.select_dtypes(exclude=["number", "bool"]))


def _with_categories(X: pd.DataFrame) -> pd.DataFrame:
    return X.astype(dict.fromkeys(_texts(X), "category"))


def _without_text_gaps(X: pd.DataFrame) -> pd.DataFrame:
    return X.fillna(dict.fromkeys(_texts(X), ""))


def ours(X: pd.DataFrame, has_classes: bool, seed: int):
    return (OrtTableClassifier if has_classes else OrtTableRegressor)(random_state=seed, threads=1)


def boosting(X: pd.DataFrame, has_classes: bool, seed: int):
    kind = HistGradientBoostingClassifier if has_classes else HistGradientBoostingRegressor
    return make_pipeline(FunctionTransformer(_with_categories), kind(random_state=seed))


def catboost(X: pd.DataFrame, has_classes: bool, seed: int):
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostClassifier if has_classes else CatBoostRegressor
    model = kind(
        cat_features=_texts(X), random_seed=seed, thread_count=1, silent=True,
        allow_writing_files=False,
    )  # fmt: skip
    return make_pipeline(FunctionTransformer(_without_text_gaps), model)


def perceptron(X: pd.DataFrame, has_classes: bool, seed: int):
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), _texts(X)),
        (
            make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()),
            make_column_selector(dtype_include=["number", "bool"]),
        ),
    )
    if has_classes:
        return make_pipeline(columns, MLPClassifier(random_state=seed))
    scaled = TransformedTargetRegressor(
        MLPRegressor(random_state=seed), transformer=StandardScaler()
    )
    return make_pipeline(columns, scaled)
