import numpy as np
import pandas as pd


def orders(rows, seed=0):
    """The price needs a far-off number, a missing value, a category and the weekday."""
    rng = np.random.default_rng(seed)
    weight = rng.standard_normal(rows).round(2)
    rating = np.where(rng.random(rows) < 0.3, np.nan, rng.integers(1, 6, rows))
    wood = rng.choice(["oak", "elm", "café"], rows)
    day = pd.DatetimeIndex(
        np.datetime64("2022-01-01") + rng.integers(900, size=rows).astype("m8[D]")
    )
    price = 5000 + 100 * (
        weight + 2 * np.isnan(rating) + 2 * (wood == "oak") + 2 * (day.day_of_week > 4)
    )
    columns = {
        "weight": weight + 1e9,
        "rating": rating,
        "wood": wood,
        "day": day.strftime("%Y-%m-%d"),
    }
    size = np.where(weight > 0, "large", "small")
    return pd.DataFrame(columns | {"price": price.round(2), "size": size})
