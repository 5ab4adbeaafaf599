"""Every documented name keeps working. Only public interfaces are used, and additional names are allowed."""

import csv
import importlib
import inspect
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import h5py
import pytest
from ase.build import molecule

from pseudosig_cli import api

TRAINING_OPTIONS = """--labeled --unlabeled --valid --test --target --backbone --recipe --proxy --label-fraction
    --select --init --seed --time-limit --device --config --set --output -o --resume --overwrite"""
COMMAND_OPTIONS = {
    "prepare": "--output -o --label --labels-from --charge --multiplicity --embed --skip-invalid --overwrite"
    " --embedding-protocol",
    "train": TRAINING_OPTIONS,
    "pseudolabel": "--output -o --network-only --select --top --suggest --unit --device --overwrite",
    "evaluate": "--network-only --json --report --unit --device --overwrite",
    "ablate": f"{TRAINING_OPTIONS} --drop --seeds --json",
    "pretrain": "--output -o --time-limit --backbone --set --init --exclude --device --seed --resume --overwrite",
    "backbones": "--check --json",
    "info": "--json",
}
CRITERIA = "random confidence ppp multi-model occam multi-label multi-label-log multi-data alpha-cut gsd"
ABLATIONS = "pseudo-label uncertainty student uniform warm-start teachers episodes correction"
PREDICTION_COLUMNS = "std lower upper epistemic aleatoric weight unfamiliar note"
CHECK_NAMES = {
    *("shapes", "rotation", "translation", "atom order", "batch company", "finite gradients", "lone atoms"),
    *("linear molecules", "distant fragments", "save and load", "overfit"),
}

# Every key except the data paths, with a value that keeps training short.
SETTINGS = {
    "recipe": "auto",
    "valid": None,
    "test": 0.2,
    "target": "homo",
    "label_fraction": 0.9,
    "backbone": "painn",
    "proxy": "lumo",
    "select": "ppp",
    "init": None,
    "seed": 1,
    "time_limit": "1h",
    "device": "cpu",
    "split_seed": 1,
    "mix_geometries": False,
    "backbone_options": {"features": 32, "layers": 1},
    "pooling": "auto",
    "head": "evidential",
    "evidence_penalty": 0.5,
    "optimizer": "muon",
    "learning_rate": 1e-3,
    "halve_every": None,
    "weight_decay": 0.01,
    "clip_norm": 1,
    "precision": "float32",
    "batch_size": 16,
    "first_epochs": 1,
    "episodes": 1,
    "episode_epochs": 1,
    "patience": 3,
    "keep_first_stage": True,
    "use_pool": True,
    "labeled_share": 0.5,
    "weighting": "epistemic",
    "relabel": "episode",
    "fresh_student": False,
    "select_share": 0.5,
    "second_opinions": 0.2,
    "warm_epochs": 1,
    "warm_learning_rate": 3e-3,
    "reuse_warm_start": False,
    "frozen_share": 0.5,
    "teachers": 2,
    "correction": True,
    "full_correction": False,
    "schedule": None,
}
SETTING_VALUES = {
    "recipe": "auto paper supervised",
    "pooling": "paper sum mean auto",
    "head": "evidential gaussian point",
    "optimizer": "adam muon",
    "precision": "float32 bfloat16",
    "weighting": "epistemic likelihood total aleatoric uniform",
    "relabel": "episode epoch",
    "select": CRITERIA,
}
API_PARAMETERS = {
    "prepare": "sources output * labels labels_from charge multiplicity embed skip_invalid overwrite",
    "train": "output * config resume overwrite",
    "pseudolabel": "run data output * network_only select top suggest device overwrite",
    "evaluate": "run data * network_only report device overwrite",
    "ablate": "output * drop seeds config resume overwrite",
    "pretrain": "corpus output * exclude resume overwrite",
    "info": "path *",
    "load": "run * device",
}
PLUGIN_API = {
    "pseudosig_cli.backbone": "ELEMENTS ELEMENT_EMBEDDING_SIZE Backbone BackboneConfig BackboneSpec Graph hookimpl ops",
    "pseudosig_cli.backbone.ops": """knots get_spline_knots gaussian_basis lookup convolve vector_convolve
        angular_convolve append_norms apply_gates apply_linear shifted_softplus is_triton_enabled Linear""",
    "pseudosig_cli.backbone.check": "check_backbone graph_of build_graph",
    "pseudosig_pyg": "PyGBackbone import_schnet import_dimenetpp",
}
BACKBONE_OPTIONS = {
    "painn": "features layers gaussians cutoff",
    "schnet": "features layers gaussians cutoff",
    "dimenetpp": "features blocks interaction_features basis_features output_features spherical radial cutoff",
    "visnet": "features layers heads radial lmax cutoff",
}


def assert_includes(actual, expected):
    """`expected` is a string of names separated by whitespace."""
    assert set(expected.split()) - set(actual) == set()


def extract_words(text):
    return re.findall(r"[\w-]+", re.sub(r"(?<=\w-)\s+", "", text))  # help text wraps after hyphens


def read_csv_header(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return next(csv.reader(file))


@pytest.fixture(scope="module")
def run(sample, tmp_path_factory):
    """A run trained from a config file that sets every documented key, and the events that it emitted."""
    config = tmp_path_factory.mktemp("config") / "config.json"
    config.write_text(json.dumps(SETTINGS | {"labeled": str(sample.labeled), "unlabeled": str(sample.pool)}))
    events = []
    with api.listening(events.append):
        directory = api.train(tmp_path_factory.mktemp("run"), config=config)
    return SimpleNamespace(directory=directory, events=events)


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_command_options(cli, command):
    option_lines = re.findall(r"(?m)^  (-.*?)(?:  |$)", cli(command, "--help").stdout)
    assert_includes(extract_words(" ".join(option_lines)), COMMAND_OPTIONS[command])


def test_module_entry_point_lists_commands():
    process = subprocess.run([sys.executable, "-m", "pseudosig_cli", "--help"], capture_output=True, text=True)
    assert_includes(extract_words(process.stdout), " ".join([*COMMAND_OPTIONS, "--install-completion"]))


def test_criterion_and_ablation_names(cli):
    assert_includes(extract_words(cli("pseudolabel", "--help").stdout), CRITERIA)
    assert_includes(extract_words(cli("ablate", "--help").stdout), ABLATIONS)


def test_settings_keys_are_accepted_and_unknown_keys_are_not(run, sample, tmp_path):
    assert api.info(run.directory)["finished"]
    with pytest.raises(api.PseudosigError, match="no_such_setting"):
        api.train(tmp_path / "run", labeled=sample.labeled, no_such_setting=1)


@pytest.mark.parametrize("key", SETTING_VALUES)
def test_enumerated_setting_values(key, sample, tmp_path):
    with pytest.raises(api.PseudosigError) as raised:  # the message lists the allowed values
        api.train(tmp_path / "run", labeled=sample.labeled, **{key: "invalid"})
    assert_includes(extract_words(str(raised.value)), SETTING_VALUES[key])


def test_run_directory_names(run, get_trained_run):
    files = "config.json model.safetensors history.jsonl checkpoint.safetensors test.h5 structures.h5"
    assert (get_trained_run("paper") / "valid.h5").exists()
    assert_includes([path.name for path in run.directory.iterdir()], files)
    assert_includes(json.loads((run.directory / "config.json").read_text()), "record schedule")
    history = [json.loads(line) for line in (run.directory / "history.jsonl").read_text().splitlines()]
    assert_includes(history[-1], "stage episode step molecules seconds loss valid_mae")
    assert {"warm start", "teacher", "labels", "episode"} <= {line["stage"] for line in history}


def test_cache_names(sample, tmp_path):
    summary = api.prepare(sample.other, tmp_path / "cache.h5")
    assert_includes(dir(summary), "molecules labels skipped")
    with h5py.File(tmp_path / "cache.h5") as file:
        assert file.attrs["format"] == "pseudosig-cache"
        assert_includes(file.attrs, "format_version elements")
        assert_includes(file, "numbers positions offsets ids charge multiplicity embedded labels")
        assert_includes(file["labels"], "homo lumo gap u0 mu alpha")
        assert_includes(file["labels/homo"].attrs, "unit level count mean")


@pytest.mark.parametrize(
    ("options", "additional_columns"),
    [([], ""), (["--select=ppp", "--top=3"], "score tier unguaranteed rank"), (["--suggest=3"], "rank")],
)
def test_pseudolabel_csv_columns(cli, run, sample, tmp_path, options, additional_columns):
    cli("pseudolabel", run.directory, sample.other, "-o", tmp_path / "output.csv", *options)
    assert_includes(read_csv_header(tmp_path / "output.csv"), f"id homo {PREDICTION_COLUMNS} {additional_columns}")


def test_pseudolabel_hdf5_columns(run, sample, tmp_path):
    assert api.pseudolabel(run.directory, sample.other, tmp_path / "output.h5") == 60
    with h5py.File(tmp_path / "output.h5") as file:
        assert_includes(file["labels"], "homo")
        assert_includes(file["columns"], PREDICTION_COLUMNS)


def test_evaluate_json_keys(cli, run):
    keys = "target unit data network_only n skipped mae rmse spearman coverage90 seen unfamiliar"
    assert_includes(json.loads(cli("evaluate", run.directory, "--json").stdout), keys)


def test_info_json_keys(cli, run):
    keys = "format_version finished recipe backbone target proxy seed unit labels pool valid_mae steps seconds"
    assert_includes(json.loads(cli("info", run.directory, "--json").stdout), keys)
    assert_includes(json.loads(cli("info", "qm9-sample", "--json").stdout), "molecules elements labels head")


def test_ablate_json_keys_and_files(cli, sample, tmp_path):
    data = ["--labeled", sample.labeled, "--unlabeled", sample.other, "--device=cpu"]
    keys = ("backbone_options", "batch_size", "first_epochs", "episodes", "episode_epochs")
    settings = [f"--set={key}={json.dumps(SETTINGS[key])}" for key in keys]
    output = cli("ablate", "--drop=uniform", "--seeds=1", "--json", "-o", tmp_path / "ablation", *data, *settings)
    result = json.loads(output.stdout)
    assert_includes(result, "target unit folder arms")
    assert_includes(result["arms"], "full uniform")
    assert_includes(result["arms"]["uniform"], "mae mae_std seeds steps maes network_only_mae paper_mae")
    assert_includes([path.name for path in (tmp_path / "ablation").iterdir()], "ablation.json report.html")


def test_backbone_names_and_options(cli):
    assert_includes(json.loads(cli("backbones", "--json").stdout)[0], "name package version status")
    table = cli("backbones").stdout
    for name, options in BACKBONE_OPTIONS.items():
        row = re.search(rf"(?ms)^ *{name} .*?cutoff=", table)
        assert_includes(re.findall(r"(\w+)=", row[0]), options)


def test_check_names_and_json_keys(cli):
    results = json.loads(cli("backbones", "--check", "painn", "--json").stdout)
    assert_includes(results[0], "check passed problem")
    assert {result["check"] for result in results} >= CHECK_NAMES


@pytest.mark.parametrize("name", API_PARAMETERS)
def test_api_signatures(name):
    positional, keywords = API_PARAMETERS[name].split("*")
    parameters = inspect.signature(getattr(api, name)).parameters
    assert list(parameters)[: len(positional.split())] == positional.split()
    assert_includes(parameters, keywords)


def test_api_events(run):
    assert any(isinstance(event, api.Note) and event.text for event in run.events)
    assert any(isinstance(event, api.Progress) for event in run.events)


def test_api_model_and_prediction_attributes(run):
    model = api.load(run.directory, device="cpu")
    assert (model.target, model.unit) == ("homo", "eV")
    prediction = model.predict([molecule("CH3OH"), molecule("H2O")], network_only=True)
    for name in ["value", *PREDICTION_COLUMNS.split()]:
        assert len(getattr(prediction, name)) == 2
    assert len(model.predict(molecule("H2O")).value) == 1


@pytest.mark.parametrize("module", PLUGIN_API)
def test_plugin_api_names(module):
    assert_includes(dir(importlib.import_module(module)), PLUGIN_API[module])


def test_plugin_api_attributes():
    from pseudosig_cli.backbone import Backbone, BackboneSpec
    from pseudosig_cli.backbone.check import graph_of
    from pseudosig_pyg import PyGBackbone

    assert_includes(dir(Backbone), "capturable batch_edges")
    spec_parameters = list(inspect.signature(BackboneSpec).parameters)
    assert spec_parameters[:5] == ["name", "config", "build", "api_version", "state_version"]
    graph = graph_of([molecule("H2O")], cutoff=5.0)
    fields = "numbers molecule positions charge multiplicity edge_index distances vectors directions reverse"
    assert_includes(dir(graph), fields)
    adapter = PyGBackbone(None, lambda model, data: data, out_dim=1, cutoff=5.0, self_loops=True)
    assert_includes(adapter(graph).keys(), "z pos batch edge_index edge_weight edge_vec charge multiplicity")
