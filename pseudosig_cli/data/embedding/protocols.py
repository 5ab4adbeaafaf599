"""The named ways to embed. Caches and runs store the name, so that a model embeds as its training set was embedded."""

from dataclasses import dataclass
from importlib.util import find_spec

from pseudosig_cli.errors import PseudosigError

FORCE_FIELD_PROTOCOL = "mmff"  # also that of whatever version 0.4.0 or earlier embedded
XTB_PROTOCOL = "gfn2"
# With hydrogens. A larger molecule gets one force-field conformer under every protocol: on dyes, more effort doubled
# the time and did not reliably lower the error.
MAX_REFINED_ATOMS = 30


@dataclass(frozen=True)
class EmbeddingProtocol:
    """The effort for a molecule of at most MAX_REFINED_ATOMS. A changed definition needs a new name."""

    conformer_count: int
    xtb_step_count: int


PROTOCOLS = {FORCE_FIELD_PROTOCOL: EmbeddingProtocol(1, 0), XTB_PROTOCOL: EmbeddingProtocol(3, 2)}


def resolve_protocol(name: str | None = None) -> str:
    """Return `name` if this installation can run it, or for None the best one that it can."""
    available = [key for key, protocol in PROTOCOLS.items() if not protocol.xtb_step_count or find_spec("tblite")]
    if name and name not in PROTOCOLS:
        raise PseudosigError(f"The embedding protocol '{name}' is unknown. Use one of: {', '.join(PROTOCOLS)}.")
    if name and name not in available:
        raise PseudosigError(
            f"The embedding protocol '{name}' needs the tblite package, which has no wheel for this platform. "
            "Install conda-forge's tblite-python, or run `pseudosig prepare --embed` on another machine."
        )
    return name or available[-1]
