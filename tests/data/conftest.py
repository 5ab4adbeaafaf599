import numpy as np
import pytest

from pseudosig_cli.data.chemistry import SYMBOLS
from pseudosig_cli.data.io import sources

WATER_ATOMS = "O 0 0 0.1173\nH 0 0.7572 -0.4692\nH 0 -0.7572 -0.4692\n"


@pytest.fixture(scope="session")
def format_water():
    """Return an xyz frame of water with the given comment."""
    return lambda comment="": f"3\n{comment}\n{WATER_ATOMS}"


@pytest.fixture(scope="session")
def format_xyz():
    def format_frame(numbers, positions, comment=""):
        lines = [f"{SYMBOLS[number]} {x} {y} {z}\n" for number, (x, y, z) in zip(numbers, positions, strict=True)]
        return f"{len(lines)}\n{comment}\n{''.join(lines)}"

    return format_frame


@pytest.fixture(scope="session")
def sample_molecules():
    """20 molecules of qm9-sample."""
    return sources.load_molecules("qm9-sample").take(np.arange(0, 4000, 200))


@pytest.fixture(scope="session")
def format_raw_qm9():
    """Return one molecule of a set in the layout of QM9's published files."""

    def format_record(molecules, index):
        molecule = molecules.take(np.array([index]))
        values = {name: label.values[0] for name, label in molecule.labels.items()}
        homo, lumo, gap, u0 = (values[name] / 27.211386245988 for name in ("homo", "lumo", "gap", "u0"))
        words = [molecule.ids[0].replace("_", " "), 1, 1, 1, values["mu"], values["alpha"], homo, lumo, gap, 1, 1, u0]
        atoms = zip(molecule.numbers, molecule.positions, strict=True)
        lines = [f"{SYMBOLS[number]}\t{x}\t{y}\t{z}\t0.1" for number, (x, y, z) in atoms]
        comment = "\t".join(map(str, [*words, 1, 1, 1, 1]))
        return "\n".join([str(len(lines)), comment, *lines, "100.0\t200.0", "C\tC", "InChI=1S\tInChI=1S\n"])

    return format_record


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture
def run_prepare(cli, tmp_path):
    """Run `prepare` and return the stored molecules. `.output` holds the printed text."""

    def run_command(*arguments):
        result = cli("prepare", *arguments, "-o", "out.h5", "--overwrite")
        run_command.output = result.stderr + result.stdout
        return sources.load_molecules(tmp_path / "out.h5")

    return run_command


@pytest.fixture
def get_prepare_error(cli, tmp_path):
    """Run a `prepare` that must fail with one message and write nothing, and return the message."""

    def run_command(*arguments):
        initial_paths = set(tmp_path.rglob("*"))
        message = cli("prepare", *arguments, "-o", "refused.h5", code=1).stderr
        assert message.count("error: ") == 1
        assert set(tmp_path.rglob("*")) == initial_paths
        return message

    return run_command


@pytest.fixture(scope="session")
def assert_molecules_equal():
    def assert_equal(actual, expected, tolerance=0.0):
        for name in ("numbers", "offsets", "ids", "charge", "multiplicity", "embedded"):
            np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), err_msg=name)
        np.testing.assert_allclose(actual.positions, expected.positions, rtol=0, atol=tolerance)
        for labels, expected_labels in ((actual.labels, expected.labels), (actual.atom_labels, expected.atom_labels)):
            assert list(labels) == list(expected_labels)
            for name, label in labels.items():
                assert (label.unit, label.level) == (expected_labels[name].unit, expected_labels[name].level)
                np.testing.assert_allclose(label.values, expected_labels[name].values, rtol=0, atol=tolerance)

    return assert_equal
