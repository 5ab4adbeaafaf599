"""The whole path that a user waits for with the default recipe: from a table of SMILES to a screened library."""

import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from rdkit import Chem
from rdkit.Chem import Crippen

from benchmarks import commands, workloads
from benchmarks.accuracy.baselines import compute_descriptors
from benchmarks.measurement import Measurement, Results
from benchmarks.session import Session
from pseudosig_cli import api
from pseudosig_cli.array_types import FloatArray

LABEL_COUNT = 200
SCREENED_COUNT = 400  # by the command, and as many others by the API
LABEL_NOISE = 0.3
# The networks' training fills any time limit, so it is cut to a few steps. It has a section of its own.
SETTINGS = {"first_epochs": 1, "time_limit": "1h"}


def measure_pipeline(session: Session) -> Results:
    label_count, count = (20, 3) if session.is_quick else (LABEL_COUNT, SCREENED_COUNT)
    for size in workloads.SCAFFOLDS:
        directory = Path(tempfile.mkdtemp(dir=session.directory))
        environment = {"PSEUDOSIG_CACHE": str(directory / "cache")}
        smiles = workloads.enumerate_smiles(size, label_count + 2 * count)
        labeled, screened, others = smiles[:label_count], smiles[label_count:-count], smiles[-count:]
        labels = np.array([Crippen.MolLogP(Chem.MolFromSmiles(text)) for text in labeled])  # type: ignore[attr-defined]
        labels += np.random.default_rng(0).normal(0, LABEL_NOISE, label_count)
        table, library, run = (directory / name for name in ("table.csv", "library.smi", "run"))
        table.write_text("smiles,logp (log units)\n" + "".join(map("{},{}\n".format, labeled, labels)))
        library.write_text("\n".join(screened))

        usage = commands.run_train(run, SETTINGS | {"labeled": table, "device": session.device}, environment)
        yield Measurement(f"train, {label_count} {size} molecules, one epoch", [usage.seconds], "s")
        arguments = run, library, "-o", directory / "out.csv", "--device", session.device
        rates = {
            "pseudolabel": count / commands.run_pseudosig("pseudolabel", *arguments, environment=environment).seconds
        }
        with commands.Worker(environment) as worker:
            rates["Python API"] = worker.call(_measure_api_rate, run, others, session.device)
        peer_rates = [_measure_peer_rate(labeled, labels, screened)] if find_spec("sklearn") else []
        for name, rate in rates.items():
            peer = "forest on RDKit descriptors" if peer_rates else None
            yield Measurement(f"{name}, {count} {size} SMILES", [rate], "mol/s", peer, peer_rates)
    yield (
        "Each run starts from SMILES and an empty cache, so embedding, xTB, features and the kernel model's fit all "
        "count, and for the commands so does start-up. The label is Crippen's logP with noise. The forest needs "
        "no geometry, and computes its descriptors on one core."
    )


def _measure_api_rate(run: Path, smiles: list[str], device: str) -> float:
    predictor = api.load(run, device=device)
    predictor.predict("CCO")  # imports, and loads the kernels
    start_time = time.perf_counter()
    predictor.predict(smiles)
    return len(smiles) / (time.perf_counter() - start_time)


def _measure_peer_rate(labeled: list[str], labels: FloatArray, screened: list[str]) -> float:
    from sklearn.ensemble import RandomForestRegressor

    forest = RandomForestRegressor(n_jobs=-1).fit(list(map(compute_descriptors, labeled)), labels)
    start_time = time.perf_counter()
    forest.predict(list(map(compute_descriptors, screened)))
    return len(screened) / (time.perf_counter() - start_time)
