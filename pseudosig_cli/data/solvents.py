"""Solvents, by name or SMILES, and descriptors of their polarity, polarizability and hydrogen bonding."""

import re

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import Descriptors

from pseudosig_cli.array_types import FloatArray

MAX_SMILES_LENGTH = 200
DESCRIPTOR_COUNT = 8
NAMES_BY_SMILES = {
    "O": "water h2o d2o aqueous",
    "CO": "methanol meoh ch3oh cd3od meod",
    "CCO": "ethanol etoh",
    "CCCO": "propanol 1-propanol propan-1-ol proh",
    "CC(C)O": "isopropanol 2-propanol propan-2-ol isopropyl-alcohol iproh ipa",
    "CCCCO": "butanol 1-butanol butan-1-ol buoh",
    "CC(C)(C)O": "tert-butanol t-butanol tbuoh",
    "CCCCCCCCO": "octanol 1-octanol octan-1-ol",
    "OCCO": "ethylene-glycol ethanediol",
    "OCC(O)CO": "glycerol glycerin",
    "OCC(F)(F)F": "trifluoroethanol 2,2,2-trifluoroethanol tfe",
    "OC(C(F)(F)F)C(F)(F)F": "hexafluoroisopropanol hfip",
    "CC(=O)O": "acetic-acid acoh hoac",
    "CC#N": "acetonitrile mecn acn ch3cn cd3cn",
    "N#Cc1ccccc1": "benzonitrile phcn",
    "CS(C)=O": "dimethyl-sulfoxide dimethyl-sulphoxide dmso",
    "CN(C)C=O": "dimethylformamide n,n-dimethylformamide dmf",
    "CN(C)C(C)=O": "dimethylacetamide n,n-dimethylacetamide dmac dma",
    "CN1CCCC1=O": "n-methylpyrrolidone n-methyl-2-pyrrolidone nmp",
    "NC=O": "formamide",
    "C[N+](=O)[O-]": "nitromethane meno2",
    "CC(C)=O": "acetone",
    "CCC(C)=O": "butanone 2-butanone methyl-ethyl-ketone mek",
    "CCOC(C)=O": "ethyl-acetate etoac acoet ea",
    "CC1COC(=O)O1": "propylene-carbonate",
    "C1CCOC1": "tetrahydrofuran thf",
    "CC1CCCO1": "2-methyltetrahydrofuran 2-methf methf",
    "C1COCCO1": "dioxane 1,4-dioxane",
    "CCOCC": "diethyl-ether ether et2o",
    "COC(C)(C)C": "methyl-tert-butyl-ether mtbe",
    "COCCOC": "dimethoxyethane 1,2-dimethoxyethane dme",
    "ClCCl": "dichloromethane methylene-chloride dcm ch2cl2 cd2cl2",
    "ClC(Cl)Cl": "chloroform trichloromethane chcl3 cdcl3",
    "ClC(Cl)(Cl)Cl": "carbon-tetrachloride tetrachloromethane ccl4",
    "ClCCCl": "dichloroethane 1,2-dichloroethane dce",
    "S=C=S": "carbon-disulfide cs2",
    "c1ccccc1": "benzene c6h6 c6d6",
    "Cc1ccccc1": "toluene phme",
    "Cc1ccc(C)cc1": "p-xylene",
    "Clc1ccccc1": "chlorobenzene phcl",
    "Clc1ccccc1Cl": "o-dichlorobenzene 1,2-dichlorobenzene odcb",
    "COc1ccccc1": "anisole",
    "c1ccncc1": "pyridine",
    "CCN(CC)CC": "triethylamine et3n",
    "CCCCC": "pentane",
    "CCCCCC": "hexane hexanes",
    "CCCCCCC": "heptane",
    "CCCCCCCCCCCCCCCC": "hexadecane",
    "C1CCCCC1": "cyclohexane",
    "CC1CCCCC1": "methylcyclohexane mch",
}


def _normalize_name(name: str) -> str:
    """Drop case, punctuation, the prefix n- and a deuteration suffix such as -d6."""
    return re.sub(r"^n[- ]|[- ]d\d*$|[\W_]", "", name.strip().casefold())


_SMILES_BY_NAME = {_normalize_name(name): smiles for smiles, names in NAMES_BY_SMILES.items() for name in names.split()}


def find_solvent_smiles(text: str) -> str | None:
    """Return the canonical SMILES of the solvent that `text` names or spells, or None."""
    smiles = _SMILES_BY_NAME.get(_normalize_name(text), text.strip())
    if not 0 < len(smiles) <= MAX_SMILES_LENGTH or " " in smiles:
        return None
    with rdBase.BlockLogs():
        molecule = Chem.MolFromSmiles(smiles)
    return molecule and Chem.MolToSmiles(molecule, isomericSmiles=False)


def compute_solvent_descriptors(smiles: str) -> FloatArray:
    """Return DESCRIPTOR_COUNT values. Most are per surface area, because a liquid acts by its density of groups."""
    molecule = Chem.MolFromSmiles(smiles)
    functions = dict(Descriptors.descList)
    area = functions["LabuteASA"](molecule)
    hydrogen_counts = [atom.GetTotalNumHs() for atom in molecule.GetAtoms() if atom.GetSymbol() in ("N", "O")]
    amounts = [
        *(functions[name](molecule) for name in ("MolMR", "TPSA", "fr_halogen", "NumAromaticRings")),
        any(hydrogen_counts) * len(hydrogen_counts),
        len(hydrogen_counts),
    ]
    return np.r_[functions["MolLogP"](molecule), np.log(area), np.sqrt(np.array(amounts) / area)]
