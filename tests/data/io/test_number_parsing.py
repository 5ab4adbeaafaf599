from hypothesis import given, settings
from hypothesis import strategies as st

from pseudosig_cli.data.io.number_parsing import normalize_numbers, parse_label_value


@settings(derandomize=True, database=None)
@given(
    cents=st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=5),
    marks=st.sampled_from([("", "."), (",", "."), ("", ","), (".", ","), (" ", ","), ("'", ".")]),
)
def test_column_values_are_locale_independent(cents, marks):
    translation = str.maketrans({",": marks[0], ".": marks[1]})
    column = normalize_numbers([f"{value / 100:,.2f}".translate(translation) for value in cents])
    assert [parse_label_value(cell) for cell in column] == [value / 100 for value in cents]


def test_underscore_is_not_a_digit_separator(write_file, get_prepare_error):
    path = write_file("h2.extxyz", "2\nhomo=1_5 homo_unit=eV\nH 0 0 0\nH 0 0 0.74\n")
    assert "'1_5' is not a finite, unambiguous number" in get_prepare_error(path)
