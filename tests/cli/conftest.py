import pytest

from occ_lightning.cli import main


@pytest.fixture
def occ(capsys):
    """A function that runs `occ` and returns its stdout or, with `fails`, its one-line error."""

    def run_command(*arguments, fails=False):
        capsys.readouterr()
        status = main(arguments)
        stdout, stderr = capsys.readouterr()
        assert bool(status) == fails, stderr
        if not fails:
            return stdout
        assert stderr.startswith("occ: error: "), stderr
        assert stderr.count("\n") == 1, stderr
        return stderr

    return run_command
