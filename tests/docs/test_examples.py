"""Runs the shell and Python code blocks of the README and of each page in docs/.

To shorten the runs, `mnist` resolves to the bundled sample and an epoch is limited to two batches.
The pretrained backbone is downloaded from the Hugging Face hub.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers.digit_directories import load_sample_digits
from helpers.photos import write_class_directories
from PIL import Image

from occ_lightning.cli import main
from occ_lightning.data.readers import registry
from occ_lightning.study.execution import shared_settings
from occ_lightning.training import options, trainer

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES_WITH_CODE = [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text())]
# These commands take an hour or start subprocesses. tests/bench and tests/cli test equivalents.
SKIPPED_COMMAND_PATTERN = re.compile(
    r"occ bench( --full.*)?$|--recommender|--language-model|--trainer.devices|--ckpt_path last"
)
EXTRA_FLAGS_BY_SUBCOMMAND = {
    "compare": ["--seeds=1", "--jobs=1"],
    "bench": ["--no-compile", "--seconds=0", "--pause=0"],
}
PAGES_REQUIRING_CHECKPOINT = ("checkpoints.md", "predicting.md")


@pytest.fixture(autouse=True)
def example_environment(tmp_path, monkeypatch):
    """The files that the examples read, and defaults that shorten every fit."""
    shutil.copytree(ROOT / "configs", "configs")
    shutil.copytree(ROOT / "examples", "examples")
    images, labels = load_sample_digits("train", 20, (2, 3))
    write_class_directories(Path("photos"), 255 - images.repeat(2, 2), labels)
    Image.fromarray(images[0]).save("photo.jpg")
    shutil.copy(registry.SAMPLE_DIRECTORY / "t10k-images-idx3-ubyte.gz", tmp_path)
    monkeypatch.setitem(registry.NAMED_SOURCES, "mnist", registry.NAMED_SOURCES["mnist_sample"])
    monkeypatch.setitem(trainer.TRAINER_DEFAULTS, "limit_train_batches", 2)
    monkeypatch.setattr(options, "get_default_epoch_count", lambda *_: 1)
    monkeypatch.setattr(shared_settings, "_SAMPLE_EPOCHS", 1)


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_code_blocks_run(page):
    if page.name in PAGES_REQUIRING_CHECKPOINT:
        assert main(["fit"]) == 0
    namespace = {}
    for language, block in CODE_BLOCK_PATTERN.findall(page.read_text()):
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
            continue
        for line in block.splitlines():
            argv = shlex.split(line, comments=True)
            if argv[:1] == ["occ"] and not SKIPPED_COMMAND_PATTERN.search(" ".join(argv)):
                assert main([*argv[1:], *EXTRA_FLAGS_BY_SUBCOMMAND.get(argv[1], [])]) == 0, line
