"""`occ codes`, and training on its codebooks with `occ fit`."""

import pytest
import torch
from helpers.digit_directories import TINY_MODEL_FLAGS, write_digits
from lightning import seed_everything

from occ_lightning import ClassificationDataModule, Codebook, CodeClassifier, training
from occ_lightning.cli import main

FAST_FLAGS = [
    "--trainer.max_steps=25",
    "--model.channels=[8,16]",
    "--trainer.enable_progress_bar=false",
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    seed_everything(0, verbose=False)  # The function-scoped seed fixture runs after this one.
    model, data = CodeClassifier(channels=[8, 16]), ClassificationDataModule(distortion=0)
    root = tmp_path_factory.mktemp("runs")
    return str(training.fit(model, data, max_epochs=1, default_root_dir=root).folder / "best.ckpt")


def compute_distance(codebook, first, second):
    return int((codebook.matrix[first] != codebook.matrix[second]).sum())


def test_listing_shows_outputs_distance_bound_and_corrections(capsys):
    assert main(["codes", "10", "--num_outputs", "7"]) == 0
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
    assert rows["one_hot"] == ["10", "2", "5", "0"]
    assert rows["binary"] == ["4", "1", "1", "0"]
    assert rows["hadamard"] == ["11", "6", "6", "2"]
    assert rows["max_distance"] == list("7331")
    assert main(["codes", "1000000"]) == 0
    assert "hadamard" not in capsys.readouterr().out


def test_codebook_is_printed_plotted_saved_and_trained(capsys, tmp_path):
    assert main(["codes", "--classes", "a,$b^$,c", "--codebook", "binary", "--plot", "c.png"]) == 0
    assert "$b^$  01" in capsys.readouterr().out
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")
    assert main(["codes", "10", "--codebook", "hadamard", "--save", "c.csv"]) == 0
    assert main(["fit", "--model.codebook=c.csv", *FAST_FLAGS]) == 0
    model = CodeClassifier.load_from_checkpoint("runs/version_0/best.ckpt")
    assert torch.equal(model.codebook.matrix, Codebook.hadamard(10).matrix)

    assert main(["codes", "10", "--codebook", "binary", "--save", "c.csv", "--overwrite"]) == 0
    capsys.readouterr()
    assert main(["fit", "--config=runs/version_0/config.yaml"]) == 0
    assert "10 classes on 11 outputs" in capsys.readouterr().out
    resume_flags = [
        "--config=runs/version_0/config.yaml",
        "--ckpt_path=last",
        "--trainer.max_steps=30",
    ]
    assert main(["fit", *resume_flags]) == 0


def test_fit_accepts_num_outputs_and_checkpoint_stores_codewords(capsys):
    assert main(["fit", "--model.codebook=max_distance", "--model.num_outputs=8", *FAST_FLAGS]) == 0
    assert "10 classes on 8 outputs" in capsys.readouterr().out
    assert main(["test", "--ckpt_path=best"]) == 0
    assert main(["fit", "--model.codebook=binary", "--model.num_outputs=8"]) == 1
    assert "binary has 4 outputs" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["means", "confusion", "learnt"])
def test_similar_classes_get_nearby_codewords_without_test_data(checkpoint, method, monkeypatch):
    monkeypatch.setattr(ClassificationDataModule, "test_rows", property(pytest.fail))
    flags = ["--codebook=binary", f"--assign={method}"]
    # The class means are nearly equidistant, so with few bits the distances are mostly noise.
    flags = ["--codebook=learnt", "--num_outputs=512"] if method == "learnt" else flags
    assert main(["codes", f"--ckpt_path={checkpoint}", *flags, "--save=c.csv"]) == 0
    codebook = Codebook.from_csv("c.csv")
    # A briefly trained model's confusions vary by CPU, so derive the expected pairs from it.
    similarity = training.class_similarity(
        *training.load(checkpoint), method.replace("learnt", "means")
    )
    pair_similarities = (similarity + similarity.T)[tuple(torch.triu_indices(10, 10, 1))]
    distances = torch.pdist(codebook.matrix, 1)
    assert distances[pair_similarities.topk(5).indices].mean() < distances.mean()
    assert distances[pair_similarities.topk(20, largest=False).indices].mean() > distances.mean()


def test_learned_codewords_accept_a_moved_data_source(tmp_path):
    write_digits(tmp_path / "digits")
    assert main(["fit", "--data.source=digits", *TINY_MODEL_FLAGS, "--trainer.max_epochs=1"]) == 0
    (tmp_path / "digits").rename("moved")
    command = ["codes", "--ckpt_path=best", "--codebook=learnt", "--num_outputs=6"]
    assert main(command) == 1
    assert main([*command, "--data.source=moved"]) == 0


def test_similarity_table_is_matched_by_class_name(tmp_path):
    rows = ["class,d,c,b,a", "a,9,0,0,", "b,0,9,,0", "c,0,,9,0", "d,,0,0,9"]
    (tmp_path / "s.csv").write_text("\n".join(rows))
    assert main(["codes", "--codebook=binary", "--similarity=s.csv", "--save=c.csv"]) == 0
    codebook = Codebook.from_csv("c.csv")
    assert codebook.class_names == tuple("abcd")
    assert compute_distance(codebook, 0, 3) == compute_distance(codebook, 1, 2) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "pass the number of classes"),
        ("1", "at least 2 classes"),
        ("10 --save new.csv", "requires --codebook"),
        ("10 --codebook gray", "must be one of"),
        ("10 --codebook learnt", "pass --ckpt_path"),
        ("10 --codebook binary --save existing.csv", "exists"),
        ("10 --codebook learned", "max_distance, learnt, not 'learned'; or a CSV file"),
        ("10 --codebook binary --plot existing.png", "exists"),
        ("10 --codebook binary --plot new.png --save new.png", "the same file"),
        ("--classes a,b, --codebook binary", "an empty name"),
        ("3 --classes a,b --codebook binary", "2 classes are named"),
        ("--codebook binary --similarity existing.csv", "each class once"),
    ],
)
def test_invalid_arguments_are_reported_without_overwriting_files(
    arguments, message, capsys, tmp_path
):
    (existing := tmp_path / "existing.csv").write_text(content := "class,a,x\na,0,1\nb,1,0\n")
    (tmp_path / "existing.png").write_bytes(b"\x89PNG")
    assert main(["codes", *arguments.split()]) != 0
    assert message in capsys.readouterr().err
    assert existing.read_text() == content
