"""Reproduce Tables 1, 2 and 5 and Figure 5 of the FedPSFV paper.

python benchmarks/fedpsfv_paper.py SITE... --out DIR

Each run is scored on all pairs of each client's test subjects. The same command resumes from the last completed round.
"""

import io
import sys
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from fedpsfv_methods import Experiment, ImageSet, Method
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from fvedge.evaluation.metrics import ScoreSet
from fvedge.evaluation.reporting.charts import get_series_color
from fvedge.runtime.utils.files import write_atomically
from fvedge.training import fedpsfv
from fvedge.training.fedpsfv.local_training import configure_allocator

METHODS = {
    "local": Method("Local", "local"),
    "centralized": Method("Centralized", "centralized"),
    "fedavg": Method("FedAvg"),
    "moon": Method("MOON", regularizer="moon"),
    "ditto": Method("Ditto", regularizer="ditto"),
    "neither": Method("w/o D_PS and D_AA", margin="norm"),
    "no-edge-margin": Method("w/o D_AA", margin="norm", share_prototypes=True),
    "no-sharing": Method("w/o D_PS", margin="edge"),
    "fedpsfv": Method("FedPSFV", margin="edge", share_prototypes=True),
}
# (method, seed), in the order of execution.
RUNS = [
    *((name, 0) for name in reversed(METHODS)),
    *((name, seed) for seed in (1, 2) for name in ("fedpsfv", "fedavg")),
]
PLOTTED_FINGER_COUNT = 3  # of each client
PLOT_INTERVAL_ROUNDS = 5


def measure_accuracy(network, images):
    """Return the EER and the TAR at FMR 1% of the embeddings' cosine similarity."""
    embeddings, labels = images.compute_embeddings(network).numpy(), images.labels.numpy()
    probes, references = np.triu_indices(len(labels), 1)
    cosines, is_genuine = (embeddings @ embeddings.T)[probes, references], labels[probes] == labels[references]
    fingers = labels[probes]
    scores = ScoreSet(cosines[is_genuine], fingers[is_genuine], cosines[~is_genuine], fingers[~is_genuine])
    return [float(scores.compute_eer().rate), 1 - float(scores.find_operating_point(0.01).false_rejects.rate)]


def save_state(state, path):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    write_atomically(path, buffer.getvalue(), 0o600)


def run_experiment(name, seed, datasets, round_count, output_directory):
    """Train or resume one method, and return its accuracy on each client and the embeddings for Figure 5."""
    path, method = output_directory / f"{name}-seed{seed}-rounds{round_count}.pt", METHODS[name]
    state = torch.load(path) if path.exists() else {"round_index": 0, "embeddings": {}}
    if "accuracy" in state:
        return state
    experiment = Experiment(method, datasets, seed)
    if state["round_index"]:
        experiment.load_state_dict(state["weights"])
        experiment.prototypes = state["prototypes"]
    plotted_sets = [ImageSet(dataset.training_fingers[:PLOTTED_FINGER_COUNT], method) for dataset in datasets]
    for round_index in range(state["round_index"], round_count + 1):
        if round_index % PLOT_INTERVAL_ROUNDS == 0:
            state["embeddings"][round_index] = [
                (images.compute_embeddings(experiment.get_client_network(index)), images.labels)
                for index, images in enumerate(plotted_sets)
            ]
        if round_index < round_count:
            start_time = time.process_time()
            losses = np.round(experiment.run_round(round_index, round_count), 2)
            state |= {"round_index": round_index + 1, "weights": experiment.state_dict()}
            save_state(state | {"prototypes": experiment.prototypes}, path)
            cpu_time_s = time.process_time() - start_time
            print(f"{path.stem}, round {round_index + 1}: losses {losses}, {cpu_time_s:.0f} s", file=sys.stderr)
    test_sets = [ImageSet(dataset.test_fingers, method) for dataset in datasets]
    accuracy = [
        measure_accuracy(experiment.get_client_network(index), images) for index, images in enumerate(test_sets)
    ]
    if method.regularizer == "ditto":  # its global network is that of FedAvg with the same seed
        global_accuracy = [measure_accuracy(experiment.global_network, images) for images in test_sets]
        save_state({"accuracy": global_accuracy}, path.with_name(path.name.replace(name, "fedavg")))
    state = {"accuracy": accuracy, "embeddings": state["embeddings"]}
    save_state(state, path)
    return state


def write_tsne_figure(embeddings_by_round, client_names, path):
    """Plot Figure 5, with one color for each client and one marker for each of its fingers."""
    figure = Figure((2.6 * len(embeddings_by_round), 3), layout="constrained")
    panels = figure.subplots(1, len(embeddings_by_round), squeeze=False)[0]
    for axes, (round_index, clients) in zip(panels, embeddings_by_round.items(), strict=True):
        embeddings = torch.cat([embeddings for embeddings, _ in clients]).numpy()
        points = TSNE(perplexity=8, init="random", random_state=0, method="exact").fit_transform(embeddings)
        axes.set(title=f"Round {round_index}", xticks=[], yticks=[])
        for index, (name, (_, labels)) in enumerate(zip(client_names, clients, strict=True)):
            client_points, points = np.split(points, [len(labels)])
            for label, marker in enumerate("o^s"):
                x, y = client_points[labels.numpy() == label].T
                axes.scatter(x, y, 18, get_series_color(index), marker=marker, label=None if label else name)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(client_names))
    figure.savefig(path, dpi=90)


def main(
    sources: Annotated[list[Path], typer.Argument(metavar="SITE...", help="Datasets with numbered subjects.")],
    output_directory: Annotated[Path, typer.Option("--out", help="Receives each run's state, and figure5.png.")],
    round_count: Annotated[int, typer.Option("--rounds")] = 15,
) -> None:
    """Train each method, and print a Markdown table of the EER and the TAR at FMR 1%."""
    configure_allocator()
    datasets = fedpsfv.load_simulation_datasets(sources, fedpsfv.GalleryCredentials())
    client_names = [dataset.name for dataset in datasets]
    output_directory.mkdir(parents=True, exist_ok=True)
    print(f"| Method | Seed | {' | '.join(client_names)} | Mean |\n{'|---' * (len(datasets) + 3)}|")
    for name, seed in RUNS:
        state = run_experiment(name, seed, datasets, round_count, output_directory)
        cells = (f"{eer:.2%}, {tar:.1%}" for eer, tar in [*state["accuracy"], np.mean(state["accuracy"], 0)])
        print(f"| {METHODS[name].title} | {seed} | {' | '.join(cells)} |", flush=True)
        if (name, seed) == ("fedpsfv", 0):
            write_tsne_figure(state["embeddings"], client_names, output_directory / "figure5.png")


if __name__ == "__main__":
    typer.run(main)
