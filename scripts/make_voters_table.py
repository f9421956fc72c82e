"""Write examples/voters.csv and examples/new_voters.csv. All rows are synthetic."""

from pathlib import Path

import numpy as np
import pandas as pd

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "examples"
LABELED_ROW_COUNT = 600
UNLABELED_ROW_COUNT = 10


def main() -> None:
    rng = np.random.RandomState(0)
    row_count = LABELED_ROW_COUNT + UNLABELED_ROW_COUNT
    age = rng.randint(18, 86, row_count)
    income = rng.lognormal(10.8, 0.45, row_count).round(-2)
    area = rng.choice(["city", "suburb", "rural"], row_count)
    # The party names and their score functions are fictional.
    scores = {
        "amber": (50 - age) / 8 + 2 * (area == "city"),
        "teal": 5 * (np.log(income) - 10.8) + 2 * (area == "suburb"),
        "violet": (age - 55) / 10 + 2 * (area == "rural"),
    }
    table = pd.DataFrame(
        {"id": [f"synthetic-{index + 1}" for index in range(row_count)], "age": age}
    )
    table = table.assign(
        sex=rng.choice(["female", "male"], row_count), income=income.astype(int), area=area
    )
    party = (pd.DataFrame(scores) + rng.gumbel(size=(row_count, 3))).idxmax(axis=1)
    table.assign(party=party)[:LABELED_ROW_COUNT].to_csv(
        OUTPUT_DIRECTORY / "voters.csv", index=False
    )
    table[LABELED_ROW_COUNT:].to_csv(OUTPUT_DIRECTORY / "new_voters.csv", index=False)


if __name__ == "__main__":
    main()
