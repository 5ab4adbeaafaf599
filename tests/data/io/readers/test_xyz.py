import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pseudosig_cli.data.io import sources
from pseudosig_cli.errors import PseudosigError

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_blank_lines_between_frames_are_ignored(line_end, format_water, write_file, run_prepare):
    text = "\ufeff" + "\n\n".join(format_water(f"id={n}") for n in "abc")
    assert list(run_prepare(write_file("w.xyz", text.replace("\n", line_end))).ids) == ["a", "b", "c"]


@pytest.mark.parametrize("atom", ["8 0 0 1.5*^-1", "o 0 0 1.5D-1", "O1 0,0 0,0 0,15", "O\t0\t0\t.15 -0.3 extra"])
def test_atom_spellings(atom, write_file, run_prepare):
    molecules = run_prepare(write_file("w.xyz", f"3\n\n{atom}\nH 0 0.76 -0.47\nH 0 -0.76 -0.47"))
    assert (molecules.numbers[0], molecules.positions[0, 2]) == (8, 0.15)


def test_ids_are_text_and_default_to_file_name(format_water, write_file, run_prepare):
    files = [
        write_file(
            "a.xyz",
            format_water("id=000123") + format_water('name="two words"') + format_water("title") + format_water(),
        ),
        write_file("lone @ 1.xyz", format_water("Water")),
    ]
    assert list(run_prepare(*files).ids) == ["000123", "two words", "title", "a:4", "lone @ 1"]


def test_extxyz_column_order_is_free(write_file, run_prepare):
    text = "2\nProperties=pos:R:3:initial_charges:R:1:Z:I:1\n0 0 0 -1 8\n0 0 0.97 0 1\n"
    molecules = run_prepare(write_file("w.extxyz", text))
    assert (list(molecules.numbers), molecules.positions[1, 2], molecules.charge[0]) == ([8, 1], 0.97, -1)


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("1 2", (1, 2)),
        ("-1,4", (-1, 4)),
        ("0 3 water", (0, 3)),
        ("Charge: +1, Multiplicity: 4", (1, 4)),
        ("water (total charge 2-)", (-2, 1)),
        ("chrg 1 uhf 3", (1, 4)),
        ("Charge = 1 Multiplicity = 2", (1, 2)),
        ("charge=1,mult=4", (1, 4)),
        ("charge=-1=", (-1, 2)),
        ("e=-76.4 charge: 1", (1, 2)),
        ("CSD_code = ABCDEF | q = 1 | S = 0", (1, 2)),
        ("triplet water", (0, 3)),
        ("singlet-triplet gap 7.1", (0, 1)),
        ("partial charge 0.35", (0, 1)),
        ("1 2 dimethyl", (0, 1)),
        ("0 3 5", (0, 1)),
        ('note="not charge 1"', (0, 1)),
    ],
)
def test_comment_declares_state(comment, expected, format_water, write_file):
    molecules = sources.load_molecules(write_file("w.xyz", format_water(comment)))
    assert (molecules.charge[0], molecules.multiplicity[0]) == expected


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("3\n", "4\n", "atom count"),
        ("3\n", "2\n", "more atoms"),
        ("O", "Xx", "not an element"),
        ("3\n", "99999999999\n", "limit of 10,000"),
        ("id=b", "charge=0.5", "not an integer"),
        ("id=b", 'Lattice="9 0 0 0 9 0 0 0 9"', "periodic"),
        ("id=b", 'pbc="F F T"', "periodic"),
    ],
)
def test_invalid_frame_is_refused_or_skipped(old, new, cause, format_water, write_file, run_prepare, get_prepare_error):
    path = write_file("w.xyz", format_water("id=a") + format_water("id=b").replace(old, new, 1) + format_water("id=c"))
    message = get_prepare_error(path)
    assert cause in message and "w.xyz, record 2" in message
    assert list(run_prepare(path, "--skip-invalid").ids) == ["a", "c"]
    assert cause in run_prepare.output and "Read 3, skipped 1, wrote 2" in run_prepare.output


def test_truncated_file_is_refused(format_water, write_file, get_prepare_error):
    assert "ends after 2 of 3" in get_prepare_error(
        write_file("w.xyz", format_water() + format_water().rsplit("H", 1)[0])
    )


def test_bare_energy_requires_unit(format_water, write_file, run_prepare):
    path = write_file("conformers.xyz", format_water("-76.4") + format_water("-76.3"))
    assert not run_prepare(path).labels
    assert "--label energy:UNIT" in run_prepare.output
    assert run_prepare(path, "--label", "energy:meV").labels["energy"].values == pytest.approx([-0.0764, -0.0763])


@settings(SEEDED, max_examples=40)
@given(indices=st.lists(st.integers(0, 19), min_size=1, max_size=6), gap=st.sampled_from(["", "\n", " \n\n"]))
def test_concatenated_raw_qm9_round_trip(indices, gap, sample_molecules, format_raw_qm9, write_file):
    molecules = sources.load_molecules(
        write_file("raw.xyz", gap.join(format_raw_qm9(sample_molecules, index) for index in indices))
    )
    expected = sample_molecules.take(np.array(indices))
    assert list(molecules.ids) == list(expected.ids)
    np.testing.assert_array_equal(molecules.positions, expected.positions)
    np.testing.assert_allclose(molecules.labels["U0"].values, expected.labels["u0"].values, rtol=1e-14)


@settings(SEEDED, max_examples=400)
@given(start=st.integers(0, 280), length=st.integers(0, 9), noise=st.text('013 \n\t="\\:.,-eHnaif[{', max_size=6))
def test_corrupted_text_is_read_or_refused(start, length, noise, format_water, write_file):
    text = 2 * format_water('Properties=species:S:1:pos:R:3 id="a b" charge=0 e=1.5 e_unit=eV pbc="F F F"')
    try:
        molecules = sources.load_molecules(write_file("w.xyz", text[:start] + noise + text[start + length :]))
    except PseudosigError as error:
        assert "w.xyz" in str(error)
    else:
        assert list(molecules.sizes) == [3, 3] and np.isfinite(molecules.positions).all()


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("q=2 m=3", (2, 3)),
        ("Charge/Mult: -2 3", (-2, 3)),
        ("name=a charge and multiplicity = 0, 3", (0, 3)),
        ("dication +2 1", (2, 1)),
        ('{"charge": 2, "spin": 2}', (2, 3)),
        ("xtb --chrg 2 --uhf 2", (2, 3)),
        ("#chg 2, unpaired electrons: 4", (2, 5)),
        ("[charge=2] multiplicity=triplet", (2, 3)),
        ("mol_charge=2 2S+1=5", (2, 5)),
        ("frame 0 3", (0, 1)),
        ("freq=2 m=3", (0, 1)),
    ],
)
def test_comment_state_notations(comment, expected, format_water, write_file):
    molecules = sources.load_molecules(write_file("water.xyz", format_water(comment)))
    assert (molecules.charge[0], molecules.multiplicity[0]) == expected


@pytest.mark.parametrize("comment", ["-2.0 Eh", "Energy: -2.0 (hartree)", "step=1 energy = -2.0 Ha, done"])
def test_unit_after_comment_energy(comment, format_water, write_file, run_prepare, get_prepare_error):
    path = write_file("water.xyz", format_water(comment))
    assert run_prepare(path).labels["energy"].values == pytest.approx([-54.42277])
    assert "but --label specifies eV" in get_prepare_error(path, "--label", "energy:eV")
