"""Loading and splitting the data of a run. A DataSplit holds no test label and no hidden pool label."""

from dataclasses import dataclass, field, replace

import numpy as np

from pseudosig_cli.array_types import BoolArray, FloatArray, IndexArray
from pseudosig_cli.config.schema import RunConfig
from pseudosig_cli.data import splits
from pseudosig_cli.data.duplicates import describe_conflicts
from pseudosig_cli.data.graph_hash import HashArray, compute_graph_hashes
from pseudosig_cli.data.io import sources
from pseudosig_cli.data.io.label_checks import (
    check_comparable,
    get_default_target,
    get_labeled_indices,
    report_parent_molecules,
)
from pseudosig_cli.data.io.unit_parsing import convert_unit
from pseudosig_cli.data.molecules import MoleculeSet, concatenate_molecules
from pseudosig_cli.data.outliers import find_atom_outliers, find_outliers
from pseudosig_cli.data.rows import Rows
from pseudosig_cli.data.targets import TargetSpec
from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.events import MessageEvent, emit_event
from pseudosig_cli.formatting import format_list
from pseudosig_cli.inference.applicability import ApplicabilityDomain, format_rejections
from pseudosig_cli.inference.conditions import Condition

MIN_TRAINING_SIZE = 10
MIN_HOLDOUT_SIZE = 3
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_SIZE = 10_000


@dataclass(frozen=True)
class DataSplit:
    molecules: MoleculeSet  # training, validation, then pool molecules, each in a seeded order; no pool labels
    graph_hashes: HashArray  # of the training and validation molecules
    target: TargetSpec
    train: IndexArray
    valid: IndexArray
    pool: IndexArray
    conditions: list[Condition] = field(default_factory=list)

    @property
    def labels(self) -> FloatArray:
        """For each molecule, or each atom."""
        return self.molecules.all_labels[self.target.name].values

    @property
    def atom_labels_per_molecule(self) -> float:
        """0 for a molecule target."""
        return float(np.isfinite(self.labels).sum() / len(self.graph_hashes)) * (self.target.scope == "atom")

    def merge_validation(self) -> "DataSplit":
        """Return the split in which the validation molecules are training molecules."""
        return replace(self, train=np.concatenate([self.train, self.valid]), valid=self.valid[:0])


def get_validation_size(label_count: int) -> int:
    return min(max(round(VALIDATION_FRACTION * label_count), MIN_HOLDOUT_SIZE), MAX_VALIDATION_SIZE)


def load_split(config: RunConfig, learned_hashes: HashArray | None = None) -> tuple[DataSplit, MoleculeSet | None]:
    """Return the split and, separately, the test set. `learned_hashes` are the labeled bond graphs of --init."""
    input_names = config.proxy, *config.conditions
    labeled = sources.load_molecules(config.labeled, (config.target, *input_names) if config.target else None)
    condition_keys = {name.casefold() for name in config.conditions}
    candidate_names = [name for name in labeled.labels if name.casefold() not in condition_keys]
    without_conditions = labeled.select_labels(*candidate_names, *labeled.atom_labels)
    target = config.target or get_default_target(without_conditions, config.labeled)
    if target.casefold() in condition_keys:
        raise PseudosigError(f"--condition {target} is the target itself. Name a column that the label depends on.")
    if config.proxy == target:
        raise PseudosigError(f"--proxy {target} is the target itself. Name a cheaper label, xtb or none.")
    labeled_indices = get_labeled_indices(labeled, target, config.labeled)
    labeled = labeled.unify_label_names((target, *input_names)).select_labels(target, *input_names)
    label = labeled.all_labels[target]
    protocol = labeled.get_main_embedding_protocol()
    scope = Rows.select_labeled(labeled, target).scope
    train_indices, valid_indices, test_indices, hidden_indices = _split(
        config, labeled, labeled_indices, learned_hashes
    )

    def load_holdout(source: object, indices: IndexArray, scoring: bool = False) -> MoleculeSet:
        if not isinstance(source, str):
            return labeled.take(indices)
        holdout = sources.load_molecules(source, (target, *input_names), protocol=protocol)
        holdout = holdout.take(get_labeled_indices(holdout, target, source, scope)).select_labels(target, *input_names)
        expected, actual = (part.all_labels for part in (labeled, holdout))
        for name in {target, *config.conditions} & expected.keys() & actual.keys():
            check_comparable(name, expected[name], config.labeled, actual[name], source, scoring=scoring)
        return holdout

    train = labeled.take(train_indices)
    valid = load_holdout(config.valid, valid_indices)
    test = load_holdout(config.test, test_indices, scoring=True)
    if len(valid) < 2:
        raise PseudosigError(f"{config.valid} has 1 label, and calibration needs 2. Leave out --valid.")
    _check_outliers(config, train, valid, target)
    train_hashes, valid_hashes, test_hashes = map(compute_graph_hashes, (train, valid, test))
    all_labeled = concatenate_molecules([train, valid])
    conditions = [Condition.fit(name, all_labeled, config.labeled) for name in config.conditions]
    report_parent_molecules(all_labeled)
    may_conflict = scope == "molecule" and not conditions
    if may_conflict and (text := describe_conflicts(all_labeled, np.r_[train_hashes, valid_hashes], target)):
        emit_event(MessageEvent(text))
    _report_overlap("validation", valid_hashes, train_hashes)
    _report_overlap("test", test_hashes, np.concatenate([train_hashes, valid_hashes]))

    excluded = np.setdiff1d(test_hashes, train_hashes)
    is_paper_split = config.labeled == "qm9" and config.test is None  # Table 1 fixes its pool
    candidates = [
        _exclude_graphs(labeled.take(hidden_indices), excluded[:0] if is_paper_split else excluded),
        _exclude_graphs(labeled.take(np.setdiff1d(np.arange(len(labeled)), labeled_indices)), excluded),
    ]
    if config.unlabeled:  # Table 4 uses its test set as the pool
        unlabeled = sources.load_molecules(config.unlabeled, (config.proxy,), protocol=protocol)
        candidates.append(unlabeled if config.unlabeled == config.test else _exclude_graphs(unlabeled, excluded))
    pool = _build_pool(config, candidates, train)

    generator = np.random.default_rng(config.split_seed)
    valid_order = generator.permutation(len(valid))
    parts = [train, valid.take(valid_order), pool.take(generator.permutation(len(pool)))]
    if config.proxy not in ("none", "xtb"):
        if scope == "atom":
            raise PseudosigError(f"--proxy {config.proxy} cannot serve the per-atom target {target}. Use xtb or none.")
        get_labeled_indices(train, config.proxy, config.labeled, scope)
    _check_proxy_units(config, parts)
    molecules = concatenate_molecules(parts)
    _check_geometry_kinds(config, [molecules, test], protocol)
    indices = np.split(np.arange(len(molecules)), np.cumsum([len(train), len(valid)]))
    hashes = np.concatenate([train_hashes, valid_hashes[valid_order]])
    spec = TargetSpec(target, label.unit, label.level, scope, source_unit=label.source_unit)
    return DataSplit(molecules, hashes, spec, indices[0], indices[1], indices[2], conditions), test or None


def _split(
    config: RunConfig, labeled: MoleculeSet, labeled_indices: IndexArray, learned_hashes: HashArray | None
) -> tuple[IndexArray, IndexArray, IndexArray, IndexArray]:
    """Return the indices of `labeled` for training, validation and test, and those whose labels are hidden."""
    hashes = compute_graph_hashes(labeled)
    is_new = np.ones(len(labeled), bool) if learned_hashes is None else ~np.isin(hashes, learned_hashes)

    def split_holdout(indices: IndexArray, count: int, purpose: str) -> tuple[IndexArray, IndexArray]:
        candidates = indices[is_new[indices]]
        if len(candidates) < MIN_HOLDOUT_SIZE:
            raise PseudosigError(
                f"The {purpose} split needs {MIN_HOLDOUT_SIZE} molecules outside the training set of "
                f"init={config.init}; found {len(candidates)}. Add molecules, or give --valid and --test as files."
            )
        holdout = splits.split_holdout(candidates, hashes, count, config.split_seed, purpose)[1]
        return indices[~np.isin(indices, holdout)], holdout

    valid = test = labeled_indices[:0]
    if config.labeled == "qm9":
        train, paper_valid, test = splits.get_qm9_split()
        if config.recipe == "paper" or not config.label_fraction:
            valid = paper_valid
    else:
        train = np.random.default_rng(config.split_seed).permutation(labeled_indices)
    if isinstance(config.test, float):
        train, test = split_holdout(train, max(1, round(config.test * len(train))), "test")
    train, hidden = np.split(train, [round((config.label_fraction or 1) * len(train))])
    if len(train) < MIN_TRAINING_SIZE:
        raise PseudosigError(
            f"{config.labeled} leaves {len(train)} label(s) to learn from, and training needs {MIN_TRAINING_SIZE}. "
            "Add labels, raise --label-fraction or lower --test."
        )
    if not len(valid) and not config.valid:
        train, valid = split_holdout(train, get_validation_size(len(train)), "validation")
        # The only label for an element, a charge or a spin belongs in training.
        domain = ApplicabilityDomain.fit(labeled.take(train), mix_geometries=True)
        is_outside = domain.get_rejection_reasons(labeled.take(valid)) != ""
        if len(valid) - is_outside.sum() >= 2:
            train = np.concatenate([train, valid[is_outside]])
            valid = valid[~is_outside]
    return train, valid, test, hidden


def _build_pool(config: RunConfig, parts: list[MoleculeSet], train: MoleculeSet) -> MoleculeSet:
    _check_proxy_units(config, parts)
    # Without columns, the pool has no conditions: its pseudo-labels are the mean over them, which networks learn.
    pool = concatenate_molecules([replace(part.select_labels(config.proxy), columns={}) for part in parts])
    domain = ApplicabilityDomain.fit(train, mix_geometries=True)
    if config.recipe == "paper":  # the paper uses all of PC9, radicals and triplets included
        domain = replace(domain, charges=np.unique(pool.charge), multiplicities=np.unique(pool.multiplicity))
    reasons = domain.get_rejection_reasons(pool)
    return _remove_from_pool(pool, reasons != "", format_rejections(reasons, pool.ids))


def _exclude_graphs(pool: MoleculeSet, test_hashes: HashArray) -> MoleculeSet:
    if not (len(test_hashes) and len(pool)):
        return pool
    return _remove_from_pool(pool, np.isin(compute_graph_hashes(pool), test_hashes), "they are also in the test set")


def _remove_from_pool(pool: MoleculeSet, mask: BoolArray, reason: str) -> MoleculeSet:
    if not mask.any():
        return pool
    emit_event(MessageEvent(f"Left {mask.sum():,} molecule(s) out of the pool: {reason}."))
    return pool.take(np.flatnonzero(~mask))


def _report_overlap(split_name: str, hashes: HashArray, training_hashes: HashArray) -> None:
    if count := np.isin(hashes, training_hashes).sum():
        text = f"{count:,} of {len(hashes):,} {split_name} molecules share a bond graph with one the run learns from."
        emit_event(MessageEvent(text))


def _check_outliers(config: RunConfig, train: MoleculeSet, valid: MoleculeSet, target: str) -> None:
    molecules = concatenate_molecules([train, valid])
    rows = Rows.select_labeled(molecules, target)
    values = rows.get_labels(target)
    if config.allow_outliers:
        return
    is_atomic = rows.scope == "atom"
    outliers = (
        find_atom_outliers(rows.atom_numbers, values) if is_atomic else find_outliers(molecules.composition, values)
    )
    if not len(outliers):
        return
    source = config.valid if config.valid and rows.molecule_indices[outliers[0]] >= len(train) else config.labeled
    label = molecules.all_labels[target]
    values = convert_unit(values, label.unit, label.source_unit)
    listed = format_list((f"{rows.format_name(index)} ({values[index]:.6g})" for index in outliers), 5)
    if is_atomic:
        values = values[rows.atom_numbers == rows.atom_numbers[outliers[0]]]
    low, high = np.quantile(values, [0.1, 0.9], method="nearest")
    upper_bound = f"{high:.4g} {label.source_unit or label.unit}".rstrip()
    raise PseudosigError(
        f"{source}: {target} is implausible for {listed}, where most labels lie between {low:.4g} and {upper_bound}. "
        "Check the decimal point and the unit, or pass --set allow_outliers=true if it is real."
    )


def _check_proxy_units(config: RunConfig, parts: list[MoleculeSet]) -> None:
    labels = [part.labels[config.proxy] for part in parts if config.proxy in part.labels]
    for label in labels[1:]:
        check_comparable(config.proxy, labels[0], config.labeled, label, "another input")


def _check_geometry_kinds(config: RunConfig, parts: list[MoleculeSet], protocol: str | None) -> None:
    embedded = np.concatenate([part.embedded for part in parts])
    if embedded.any() and not embedded.all() and not config.mix_geometries:
        raise PseudosigError(
            f"{embedded.sum():,} of the {len(embedded):,} geometries were built by `prepare --embed` and the rest "
            "were not, and a model of one kind is inaccurate on the other. Use one kind, or pass "
            "--set mix_geometries=true."
        )
    if not config.mix_geometries and (count := sum(part.find_other_protocols(protocol).sum() for part in parts)):
        raise PseudosigError(
            f"{count:,} geometries were embedded by another protocol than '{protocol}', that of {config.labeled}. "
            f"Pass their SMILES directly, or prepare them with --embedding-protocol {protocol}."
        )
