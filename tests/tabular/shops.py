"""A table with every kind of column, and a way to run a model's file with no ortdata."""

import numpy as np
import onnxruntime
import pandas as pd


def visits(rows, seed=0):
    """X, and a target that needs each of its columns."""
    rng = np.random.default_rng(seed)
    minutes = rng.integers(1440, size=rows)
    day = pd.DatetimeIndex(
        np.datetime64("2022-01-01") + rng.integers(900, size=rows).astype("m8[D]")
    )
    X = pd.DataFrame(
        {
            "age": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(40, 10, rows).round()),
            "member": rng.choice(["no", "yes", "Très Souvent", None], rows),
            "zone": pd.Categorical(rng.integers(1, 5, rows)),
            "day": day.strftime("%d/%m/%Y"),
            "at": [f"{n // 60:02}:{n % 60:02}" for n in minutes],
        }
    )
    y = X.age.fillna(60) / 10 + 2 * (X.member == "no") + 2 * (X.zone == 3) + 2 * X.member.isna()
    return X, (y + 2 * (day.day_of_week > 4) + 2 * np.sin(minutes / 1440 * 2 * np.pi)).rename("y")


def run_alone(model, columns):
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    feeds = {
        x.name: np.asarray(columns[x.name], object if "string" in x.type else float)
        for x in session.get_inputs()
    }
    return session.run(None, feeds)
