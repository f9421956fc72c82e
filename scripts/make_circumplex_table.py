"""Write configs/circumplex/synthetic_emotions.csv. All rows are synthetic."""

import csv
from pathlib import Path

import numpy as np

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "configs" / "circumplex"
VALENCE_AND_AROUSAL = {"excited": (1, 1), "angry": (-1, 1), "sad": (-1, -1), "calm": (1, -1)}


def main() -> None:
    rng = np.random.RandomState(0)
    with (OUTPUT_DIRECTORY / "synthetic_emotions.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["id", "heart_rate", "speech_rate", "smile", "posture", "emotion"])
        for row_index in range(400):
            emotion = list(VALENCE_AND_AROUSAL)[row_index % 4]
            valence, arousal = VALENCE_AND_AROUSAL[emotion] + rng.normal(0, 0.45, 2)
            noise = rng.normal(size=4)
            writer.writerow(
                [
                    f"synthetic-{row_index + 1}",
                    round(80 + 12 * arousal + 4 * noise[0]),
                    round(4 + 0.6 * arousal + 0.2 * valence + 0.3 * noise[1], 2),
                    round(0.5 + 0.2 * valence + 0.05 * noise[2], 2),
                    "open" if valence + 0.7 * noise[3] > 0 else "closed",
                    emotion,
                ]
            )


if __name__ == "__main__":
    main()
