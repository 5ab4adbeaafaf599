import pytest

from pseudosig_cli.data.io.unit_parsing import convert_unit, find_energy_units, split_title
from pseudosig_cli.errors import PseudosigError


@pytest.mark.parametrize(
    "unit", ["nm", "logS", "log mol/L", "kJ·mol⁻¹", "Å²", "cal/(mol K)", "M-1 cm-1", "D", "Debye", "°C", "µM", "%"]
)
@pytest.mark.parametrize("template", ["pi_pi ({})", "pi_pi[{}]", "pi_pi / {}", "pi_pi in {}", "pi_pi, {}"])
def test_split_title_finds_unit(template, unit):
    assert split_title(template.format(unit)) == ("pi_pi", unit)


@pytest.mark.parametrize("title", ["mass (dry)", "E (S1)", "gap (B3LYP)", "shift (H)", "name(s)", "m/z", "CCSD(T)"])
def test_split_title_keeps_qualifier(title):
    assert split_title(title) == (title, "")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("dG_kcal_mol", ["kcal/mol"]), ("All in kJ mol-1", ["kJ/mol"]), ("E (Ha, PBE)", ["Ha"]), ("every hat", [])],
)
def test_find_energy_units(text, expected):
    assert find_energy_units(text) == expected


@pytest.mark.parametrize(
    ("unit", "new_unit", "quantity", "expected"),
    [
        ("eV", "kcal/mol", "value", 46.1211),
        ("kcal/mol", "kJ mol⁻¹", "difference", 8.368),
        ("eV", "meV", "variance", 2e6),
        ("°C", "K", "value", 275.15),
        ("°C", "°F", "value", 35.6),
        ("°C", "°F", "difference", 3.6),
        ("D", "debye", "value", 2),
        ("nm", "", "value", 2),
    ],
)
def test_convert_unit(unit, new_unit, quantity, expected):
    assert convert_unit(2.0, unit, new_unit, quantity) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("unit", "new_unit"), [("eV", "nm"), ("nm", "eV"), ("", "eV"), ("K", "eV")])
def test_convert_unit_refuses_other_quantities(unit, new_unit):
    with pytest.raises(PseudosigError, match="cannot be converted"):
        convert_unit(1.0, unit, new_unit)
