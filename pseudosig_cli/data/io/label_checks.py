"""Checks on the labels that a command is about to use."""

import difflib
import shlex
from pathlib import Path

import numpy as np

from pseudosig_cli.array_types import IndexArray
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.io.label_requests import format_label_option
from pseudosig_cli.data.io.loader import MoleculeLoader
from pseudosig_cli.data.io.unit_parsing import describe_unit
from pseudosig_cli.data.molecules import Label, MoleculeSet
from pseudosig_cli.data.rows import Rows, Scope
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event, suppress_messages
from pseudosig_cli.formatting import format_list


def find_label_name(molecules: MoleculeSet, name: str) -> str:
    """Return the spelling under which `molecules` has the label `name`, ignoring case, or else `name`."""
    return next((other for other in molecules.all_labels if other.casefold() == name.casefold()), name)


def get_default_target(molecules: MoleculeSet, source: str) -> str:
    names = list(molecules.labels or molecules.atom_labels)
    name = names[0] if len(names) == 1 else find_label_name(molecules, "homo")
    if name not in molecules.all_labels:
        raise PseudosigError(f"{source} has no default target. {format_label_hint(source, 'NAME')}")
    return name


def report_parent_molecules(molecules: MoleculeSet) -> None:
    """Report the labeled salts and solvates, whose labels may not describe the parent that replaces them."""
    notes = molecules.get_notes()
    if len(indices := np.flatnonzero(notes != "")):
        text = (
            f"{len(indices):,} salt(s) or solvate(s) are learned as their parent molecule, such as "
            f"{molecules.ids[indices[0]]}: {notes[indices[0]]}. If the label depends on the counterion, as a melting "
            "point does, remove them, or pass a column of counterions as --condition."
        )
        emit_event(MessageEvent(text))


def get_labeled_indices(molecules: MoleculeSet, name: str, source: str, scope: Scope | None = None) -> IndexArray:
    """Return the molecules that have a value of the label `name`, for any atom. It must have `scope`, if given."""
    if name not in molecules.all_labels:
        raise PseudosigError(f"{source} has no label {name!r}. {format_label_hint(source, name)}")
    rows = Rows.select_labeled(molecules, name)
    if scope not in (None, rows.scope):
        raise PseudosigError(f"{source} has {name!r} for each {rows.scope}. Give a value for each {scope}.")
    if not len(rows):
        raise PseudosigError(f"{source} has no value of label {name!r}. Give molecules that have some.")
    return np.unique(rows.molecule_indices)


def check_comparable(
    name: str, label: Label, source: str, other: Label, other_source: str, *, scoring: bool = False
) -> None:
    """Raise if units or levels of theory differ. With `scoring`, different levels only cause a message."""
    if label.unit != other.unit:
        unit, other_unit = (describe_unit(each.source_unit or each.unit) for each in (label, other))
        raise PseudosigError(
            f"Label {name!r} {unit} in {source} but {other_unit} in {other_source}. "
            f"Prepare both in one unit, with --label {name}:UNIT."
        )
    if label.level and other.level and label.level != other.level:
        levels = f"Label {name!r} is at level {label.level} in {source} but at {other.level} in {other_source}."
        if not scoring:
            raise PseudosigError(f"{levels} Use one level; a cheaper one can serve as --proxy under another name.")
        emit_event(MessageEvent(f"{levels} The scores include the difference between the two."))


def format_label_hint(source: str | Path, name: str) -> str:
    """Return the remedy for a `source` that lacks the label `name`."""
    path = sources.locate_source(source)
    loader = MoleculeLoader(skip_invalid=True, on_failure="skip")
    with suppress_messages():
        molecules = next(loader.load_sources([path]))
    labels = list(molecules.all_labels)
    embed_option = " --embed" if molecules.embedded.any() and not sources.is_cache(path) else ""
    command = f"pseudosig prepare {shlex.quote(str(source))} -o OUT.h5{embed_option}"
    alternatives = f"Its labels are {format_list(labels)}: choose one with --target. " if labels else ""
    if predicted_key := next(iter(loader.labels.predicted_keys), None):
        return (
            f"{alternatives}Its values of '{predicted_key}' are predictions that `pseudolabel` wrote, not labels. "
            f"To use them as labels anyway, run `{command} --label {predicted_key}`."
        )
    if sources.is_cache(path):
        option = format_label_option("FIELD", name)
        return f"{alternatives}Name a field of the original files with `pseudosig prepare SOURCE -o OUT.h5 {option}`."
    if not loader.labels.unstored:
        return f"{alternatives}Take it from a table with `{command} --labels-from TABLE {format_label_option(name)}`."
    keys_by_lowercase = {key.lower(): key for key in loader.labels.unstored}
    closest = difflib.get_close_matches(name.lower(), keys_by_lowercase, n=1, cutoff=0.5)
    option = format_label_option(keys_by_lowercase[closest[0]] if closest else "FIELD", name)
    return (
        f"{alternatives}--target also takes a field with no stated unit: {format_list(loader.labels.unstored)}. "
        f"To give one a name and a unit, such as eV or hartree, run `{command} {option}`."
    )
