"""Fields that annotate other fields, with a unit or as predictions."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pseudosig_cli.data.io.records import Field, Record

PREDICTION_MARKER = "predicted_labels"  # a field that lists the keys of predicted fields
# Up to version 0.3.0, `pseudolabel` wrote no marker, so its other columns identify its output.
LEGACY_PREDICTION_KEYS = {"std", "lower", "upper", "unfamiliar"}
# The other columns of `pseudolabel`: these names alone for one target, and as suffixes for several.
STATISTIC_NAMES = ("std", "lower", "upper", "epistemic", "aleatoric", "weight")
UNIT_KEY = re.compile(r"(?i)(?:(.*?)[ _.-]+)?units?")


def is_marked(key: str, marker: str) -> bool:
    """Whether the field `key` is one of the predictions that `marker` lists, or a statistic of one."""
    names = marker.split()
    name = key.partition(" ")[0]
    stem, _, suffix = name.rpartition("_")
    return name in names or key in STATISTIC_NAMES or (stem in names and suffix in STATISTIC_NAMES)


def group_records(records: Sequence[Record]) -> Iterator[tuple[tuple[Field, ...], list[int]]]:
    """Yield each distinct tuple of annotated fields, and the indices of the valid records that have it."""
    groups = defaultdict(list)
    for index, record in enumerate(records):
        if record.fields and not record.error_message:
            groups[record.fields].append(index)
    for fields, indices in groups.items():
        columns = [
            column
            for column, field in enumerate(fields)
            if field.key == PREDICTION_MARKER or (UNIT_KEY.fullmatch(field.key) and not field.is_cached)
        ]
        subgroups: dict[tuple[str, ...], list[int]] = defaultdict(list) if columns else {(): indices}
        for index in indices if columns else ():
            subgroups[tuple(str(records[index].values[column]) for column in columns)].append(index)
        for values, subgroup in subgroups.items():
            annotations = {fields[column]: value for column, value in zip(columns, values, strict=True)}
            yield tuple(_annotate_field(field, fields, annotations) for field in fields), subgroup


def _annotate_field(field: Field, fields: tuple[Field, ...], annotations: dict[Field, str]) -> Field:
    if field.is_cached or field in annotations:
        return field
    keys = [other.key for other in fields if other.origin == field.origin]
    if PREDICTION_MARKER not in keys and LEGACY_PREDICTION_KEYS.issubset(keys):
        field = field._replace(is_predicted=True)
    for annotation, value in annotations.items():
        if annotation.origin != field.origin or not value:
            continue
        if not (match := UNIT_KEY.fullmatch(annotation.key)):
            field = field._replace(is_predicted=is_marked(field.key, value))
        elif not match[1]:  # a bare "unit" does not specify which field it describes
            field = field._replace(caption=f"{field.caption} {value}")
            if field.origin and len(keys) == 2 and not field.unit:
                field = field._replace(unit=value)
        elif re.fullmatch(rf"(?i){re.escape(match[1])}([ _]value)?", field.key):
            field = field._replace(unit=value)
    return field
