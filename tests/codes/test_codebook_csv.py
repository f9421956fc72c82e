"""Tests of reading a codebook from a CSV file."""

import numpy as np
import pytest

from occ_lightning import Codebook


@pytest.mark.parametrize(
    "content",
    [
        "emotion,valence,arousal\nglad,1,1\nangry,0,1\nsad,0,0\n",
        "\ufeffCircumplex\r\n\r\nEmotion;valence;arousal;\r\nglad;1;1,0;\r\nangry;0;1;\r\nsad;0;0;",
        "glad, 1, 1\nangry, 0, 1\n\nsad, 0, 0\n",
    ],
)
def test_codebook_csv_is_read_and_matched_by_class_name(tmp_path, content):
    (tmp_path / "code.csv").write_bytes(content.encode())
    codebook = Codebook.from_csv(tmp_path / "code.csv")
    assert codebook.output_names == (("valence", "arousal") if "valence" in content else None)
    assert np.array_equal(
        codebook.for_classes(["Angry", "glad", "sad"]).matrix, [[0, 1], [1, 1], [0, 0]]
    )
    with pytest.raises(ValueError, match=r"Only in the data: calm\. Only in the codebook: sad"):
        codebook.for_classes(["angry", "calm", "glad"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,0,1\nb,0,1\n", "code.csv: classes 'a' and 'b' have the same codeword"),
        ("a,0,1\na,1,1\n", "got 'a' 2 times"),
        ("a,0,1\nb,2,1\n", "line 2 .*only 0s and 1s"),
        ("a,0,1\nb,,1\n", "line 2 .*only 0s and 1s"),
        ("name\na\nb\n", "code.csv"),
    ],
)
def test_invalid_codebook_csv_raises_descriptive_error(tmp_path, content, message):
    (tmp_path / "code.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        Codebook.from_csv(tmp_path / "code.csv")
