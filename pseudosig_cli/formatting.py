"""Formatting of user-supplied text for messages and pages."""

from collections.abc import Iterable, Mapping


def format_list(names: Iterable[str], max_count: int = 30) -> str:
    names = list(names)
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


def format_counts(counts: Mapping[str, int]) -> str:
    """Format the number of molecules with each value, such as '-1: 3 molecules, 0: 1 molecule'."""
    return ", ".join(f"{value}: {count:,} molecule{'s' * (count != 1)}" for value, count in counts.items())


def format_ignored_files(files: Iterable[str]) -> str:
    return f"Not read, as they are not molecule files: {format_list(files, 5)}"


def escape_control_characters(text: str, allowed: str = "") -> str:
    """Escape the control characters that are not in `allowed`: they can control a terminal or invalidate an SVG."""
    return "".join(char if char.isprintable() or char in allowed else ascii(char)[1:-1] for char in text)


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600)):
        if seconds >= 2 * length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"
