"""The manual's commands succeed with shortened schedules, its links resolve, and its settings page is current."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import ase.io
import openpyxl
import pytest
from ase import Atoms
from ase.units import Hartree
from rdkit import Chem
from rdkit.Chem import AllChem, Crippen

from pseudosig_cli import api
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.data.io import sources

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "examples/tables/README.md"]
SMILES = [f"{'C' * length}{end}" for length in range(1, 7) for end in ("O", "N", "F", "=O", "#N")]
SHORT_SCHEDULE = [
    "first_epochs=0.001",
    "episode_epochs=0.001",
    "episodes=1",
    "batch_size=16",
    "backbone_options.features=32",
    "warm_epochs=0.001",
    "time_limit=6s",  # `--set` overrides a command's own `--time-limit`, which may not be repeated
]
ORCA_OUTPUT = """\
                                 * O   R   C   A *
Your calculation utilizes the basis: 6-31G(2df,p)
|  1> ! B3LYP 6-31G(2df,p)
---------------------------------
CARTESIAN COORDINATES (ANGSTROEM)
---------------------------------
{coordinates}

 Total Charge           Charge          ....    0
 Multiplicity           Mult            ....    1

FINAL SINGLE POINT ENERGY {energy:.9f}
                             ****ORCA TERMINATED NORMALLY****
"""


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def extract_commands(page):
    lines = [line for block in extract_code_blocks(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True) for line in lines]


def write_orca_output(path, atoms, energy):
    """Write the parts of an ORCA output that hold a geometry and its `energy` in hartree."""
    lines = ["  {:2} {:12.6f} {:12.6f} {:12.6f}".format(atom.symbol, *atom.position) for atom in atoms]
    path.write_text(ORCA_OUTPUT.format(coordinates="\n".join(lines), energy=energy))


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory, sample):
    """The input files that the manual's commands name, built from the bundled QM9 sample and from SMILES."""
    directory = tmp_path_factory.mktemp("inputs")
    shutil.copy(sample.labeled, directory / "dft.h5")

    molecules = sources.load_molecules(sample.labeled)
    frames = []
    for index in range(20):
        atom_mask = molecules.molecule_indices == index
        info = {"epsHOMO": molecules.labels["homo"].values[index] / Hartree}
        frames.append(Atoms(molecules.numbers[atom_mask], molecules.positions[atom_mask], info=info))
    ase.io.write(directory / "dft.extxyz", frames)
    (directory / "jobs").mkdir()
    for index in range(3):
        energy = molecules.labels["u0"].values[index] / Hartree
        write_orca_output(directory / f"jobs/job{index}.out", frames[index], energy)

    (directory / "library.smi").write_text("\n".join(SMILES[:5]))
    (directory / "screen.csv").write_text("smiles\nCC(C)O\nCOC\n")
    rows = [f"{smiles},{Crippen.MolLogP(Chem.MolFromSmiles(smiles)) - 4:.2f}" for smiles in SMILES]
    (directory / "table.csv").write_text("\n".join(["smiles,hydration (kcal/mol)", *rows]))
    workbook = openpyxl.Workbook()
    workbook.active.append(["name", "gap", "homo"])
    with Chem.SDWriter(str(directory / "mols.sdf")) as writer:
        for index, smiles in enumerate(SMILES):
            molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
            AllChem.EmbedMolecule(molecule, randomSeed=1)
            molecule.SetProp("_Name", f"m{index}")
            writer.write(molecule)
            workbook.active.append([f"m{index}", 7 + index / 10, -7 - index / 50])
    workbook.save(directory / "gaps.xlsx")
    shutil.copy(directory / "mols.sdf", directory / "pool.sdf")
    return directory


def shorten_training(arguments):
    """Add options that reduce training to a few steps."""
    if arguments[0] == "pretrain":
        return [*arguments, "--set=max_steps=1", "--set=backbone_options.features=32"]
    if arguments[0] == "train" and "--resume" not in arguments:
        return [*arguments, *(f"--set={setting}" for setting in SHORT_SCHEDULE)]
    return arguments


@pytest.mark.parametrize("page", [page for page in PAGES if extract_commands(page)], ids=lambda page: page.name)
def test_documented_commands_succeed(page, input_directory, cli, get_trained_run, tmp_path):
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    if "runs/homo" in page.read_text() and "-o runs/homo" not in page.read_text():
        shutil.copytree(get_trained_run("auto"), "runs/homo")
    for program, *arguments in extract_commands(page):
        if program == "make":
            assert re.search(rf"^{arguments[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        else:
            assert program == "pseudosig"
            if arguments[0] == "prepare":
                Path(arguments[arguments.index("-o") + 1]).unlink(missing_ok=True)
            cli(*shorten_training(arguments))


def test_python_example_succeeds(input_directory, tmp_path, monkeypatch, capsys):
    shutil.copy(input_directory / "table.csv", tmp_path)
    monkeypatch.chdir(tmp_path)
    (example,) = extract_code_blocks(ROOT / "docs/reference.md", "python")
    exec(example.replace('"3m"', '"6s"'))
    assert capsys.readouterr().out.endswith(" eV\n")


def test_settings_page_matches_schema():
    """If this fails, give each new field a docstring and run `make docs`."""
    assert [name for name, field in RunConfig.model_fields.items() if not field.description] == []
    page = (ROOT / "docs/settings.md").read_text()
    assert page == runpy.run_path(ROOT / "scripts/make_settings_page.py")["render_page"]()
    assert [key for key in RunConfig().to_settings() if f"| `{key}` |" not in page] == []


def test_api_names_are_documented():
    python = (ROOT / "docs/reference.md").read_text()
    assert [name for name in api.__all__ if f"`{name}" not in python] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_link_targets_exist(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)", page.read_text()):
        target = page.parent / name
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.+)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
