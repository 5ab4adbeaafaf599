"""What `pseudolabel` is asked to write. It is validated before torch is imported."""

from dataclasses import dataclass
from pathlib import Path

from pseudosig_cli import filesystem
from pseudosig_cli.config.choices import CRITERION_NAMES
from pseudosig_cli.data.io import export
from pseudosig_cli.errors import PseudosigError


@dataclass(frozen=True)
class PredictionRequest:
    output: Path
    overwrite: bool
    network_only: bool
    select: str | None
    top: int | None
    suggest: int | None
    unit: str | None = None

    @property
    def is_structures_only(self) -> bool:
        return bool(self.suggest) and self.output.suffix.lower() == ".xyz"

    def __post_init__(self) -> None:
        if (self.select is None) != (self.top is None):
            raise PseudosigError("--select and --top go together: --select CRITERION --top K.")
        if self.select is not None and self.suggest is not None:
            raise PseudosigError("Give --select or --suggest, not both.")
        for option, count in {"--top": self.top, "--suggest": self.suggest}.items():
            if count is not None and count < 1:
                raise PseudosigError(f"{option} is {count}. Ask for at least one molecule.")
        if self.select not in (None, *CRITERION_NAMES):
            raise PseudosigError(f"Unknown criterion {self.select!r}. Choose from {', '.join(CRITERION_NAMES)}.")
        if self.suggest and not self.is_structures_only and self.output.suffix.lower() not in export.WRITERS:
            raise PseudosigError(f"{self.output}: end the name in .xyz, or in {', '.join(export.WRITERS)}.")
        if not self.is_structures_only:
            export.check_output(self.output, overwrite=self.overwrite)
        elif not self.overwrite:
            filesystem.check_path_available(self.output)


def create_selection_error(target: str) -> PseudosigError:
    return PseudosigError(
        f"--select ranks molecules by one pseudo-label each, and {target} has a value for each atom. "
        "Leave it out, and filter atoms by their std."
    )
