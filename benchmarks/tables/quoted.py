"""The paper's figures, quoted. Errors are in meV, and each pair is HOMO / LUMO."""

from pseudosig_cli.workflows.ablate import PAPER_MAE

# By backbone and ablation variant: on QM9 (Table 2) and on PC9 (Table 4).
TABLE_2 = {
    ("schnet", "pseudo-label"): "41 / 34",
    ("schnet", "full"): "32.9 / 24.7",
    ("dimenetpp", "pseudo-label"): "24.6 / 19.5",
    ("dimenetpp", "full"): "20.4 / 18.2",
}
TABLE_4 = {
    ("schnet", "pseudo-label"): "243.4 / 225.0",
    ("dimenetpp", "pseudo-label"): "230.4 / 184.2",
    ("dimenetpp", "full"): "214.4 / 175.8",
}
# By label fraction and backbone: the baseline, and PSEUDσ.
TABLE_3 = {
    (0.01, "schnet"): ("265.4 / 290.6", "276.2 / 232.8"),
    (0.01, "dimenetpp"): ("248.9 / 229.3", "230.2 / 224.1"),
    (0.1, "schnet"): ("119.0 / 93.3", "88.8 / 78.3"),
    (0.1, "dimenetpp"): ("81.1 / 60.8", "67.4 / 59.2"),
}
TABLE_5 = {
    variant: f"{1000 * mae:.1f} / {1000 * PAPER_MAE['lumo'][variant]:.1f}" for variant, mae in PAPER_MAE["homo"].items()
}
FIGURE_3_SPEARMAN = {"qm9": 0.42, "pc9": 0.35}
