"""The `fvedge train` and `fvedge federation` commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fvedge.cli.options import KeyOption, PassphraseOption, read_passphrase

if TYPE_CHECKING:
    from fvedge.training.fedpsfv import RunRecord

app = typer.Typer()
federation_app = typer.Typer(help="Federated training across machines, with Flower.", no_args_is_help=True)
app.add_typer(federation_app, name="federation")

_IMAGENET = "imagenet"
_SOURCE_HELP = "A client's images: a dataset directory, a gallery directory or a backup."
_GROUP_SIZE_HELP = "Send one noisy mean per this many fingers. 1 sends usable templates without noise, as in the paper."
_FEDERATION_TASK = "Federation, which uses a separate environment with Python 3.11 or later,"

ServerDirectoryArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The server directory.")]
RunDirectoryOption = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="Output directory. An interrupted run resumes from it.")
]
RoundCountOption = Annotated[
    int | None, typer.Option("--rounds", help="Number of rounds, each one epoch per client. Default: 8.")
]
SeedOption = Annotated[int, typer.Option("--seed", help="Seed of batch sampling and augmentation.")]
LearningRateOption = Annotated[
    float | None, typer.Option("--learning-rate", help="Peak learning rate. Default: 0.0015.")
]
InitialModelOption = Annotated[
    str | None,
    typer.Option("--from", metavar="CHECKPOINT|imagenet", help="Initial weights. Default: the bundled model."),
]
BackboneOption = Annotated[
    Literal["compact", "mobilenetv3", "efficientnetv2-s", "convnext-tiny"] | None,
    typer.Option("--encoder", help="Backbone. Default: that of the initial weights; mobilenetv3 for imagenet."),
]
VeinMapOption = Annotated[
    bool,
    typer.Option("--vein-map/--no-vein-map", help="Train the vein map head, or only the embedding as in the paper."),
]
SharePrototypesOption = Annotated[
    bool,
    typer.Option(
        "--share-prototypes/--no-share-prototypes",
        help="Extend each client's classifier with the other clients' prototypes.",
    ),
]
EdgeMarginOption = Annotated[
    bool,
    typer.Option(
        "--edge-margin/--no-edge-margin",
        help="Derive the loss margin from edge intensity, or from the feature norm as in AdaFace.",
    ),
]
SharedFingersOption = Annotated[
    Path | None,
    typer.Option("--shared", metavar="CSV", help="Fingers present at several clients: site,person,finger,name."),
]


@app.command("train")
def train_model(
    sources: Annotated[list[Path], typer.Argument(metavar="SITE...", help=_SOURCE_HELP)],
    output_directory: RunDirectoryOption,
    round_count: RoundCountOption = None,
    seed: SeedOption = 0,
    learning_rate: LearningRateOption = None,
    initial_model: InitialModelOption = None,
    method: Annotated[
        Literal["fedpsfv", "local", "centralised"],
        typer.Option("--method", help="local trains one model per client; centralised pools the images."),
    ] = "fedpsfv",
    backbone: BackboneOption = None,
    use_vein_map: VeinMapOption = True,
    share_prototypes: SharePrototypesOption = True,
    use_edge_margin: EdgeMarginOption = True,
    group_size: Annotated[int, typer.Option("--blend", min=1, help=_GROUP_SIZE_HELP)] = 1,
    shared_fingers_file: SharedFingersOption = None,
    key_file: KeyOption = None,
    passphrase_file: PassphraseOption = None,
) -> None:
    """Fine-tune the encoder with FedPSFV, with all clients on this machine."""
    with _require_training_extra("train", "Training"):
        from fvedge.training import fedpsfv

    checkpoint_path = Path(initial_model) if initial_model else None
    settings = fedpsfv.create_settings(
        round_count=round_count,
        seed=seed,
        learning_rate=learning_rate,
        backbone=backbone or fedpsfv.get_default_backbone(initial_model == _IMAGENET, checkpoint_path),
        use_vein_map=use_vein_map,
        from_imagenet=initial_model == _IMAGENET,
        share_prototypes=share_prototypes,
        use_edge_margin=use_edge_margin,
    )
    networks = fedpsfv.create_initial_networks(settings, checkpoint_path)
    credentials = fedpsfv.GalleryCredentials(key_file, lambda: read_passphrase(passphrase_file))
    datasets = fedpsfv.load_simulation_datasets(sources, credentials, shared_fingers_file)
    records = fedpsfv.run_simulation(datasets, settings, networks, output_directory, method, group_size)
    for directory, record in records.items():
        _print_results(record, directory)


@federation_app.command("init")
def initialize_server(
    server_directory: ServerDirectoryArgument,
    hosts: Annotated[
        list[str], typer.Option("--host", help="A host name or address that clients connect to. Repeatable.")
    ],
) -> None:
    """On the server: generate the TLS key and certificate."""
    from fvedge.training.federation import compute_fingerprint, create_server_certificate

    certificate_path = create_server_certificate(server_directory, hosts)
    fingerprint = compute_fingerprint(certificate_path.read_bytes())
    print(f"Send {certificate_path} to every client. Its fingerprint is {fingerprint}.")


@federation_app.command("key")
def generate_key(
    name: Annotated[str, typer.Argument(help="The client's name.")],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="Output directory for NAME.key and NAME.pub.")
    ] = Path(),
) -> None:
    """On a client: generate its key pair."""
    from fvedge.training.federation import compute_fingerprint, create_client_key, read_public_key

    private_path, public_path = create_client_key(name, output_directory)
    fingerprint = compute_fingerprint(read_public_key(public_path))
    print(f"Keep {private_path} secret, and send {public_path} to the operator. Its fingerprint is {fingerprint}.")


@federation_app.command("admit")
def register_clients(
    server_directory: ServerDirectoryArgument,
    public_key_paths: Annotated[list[Path], typer.Argument(metavar="NAME.pub...", help="The clients' public keys.")],
) -> None:
    """On the server: register clients. Takes effect when `serve` next starts."""
    from fvedge.training.federation import compute_fingerprint, read_public_key, register_client

    for path in public_key_paths:
        name = register_client(server_directory, path)
        print(f"Registered {name}, with fingerprint {compute_fingerprint(read_public_key(path))}.")


@federation_app.command("serve")
def serve_federation(
    server_directory: ServerDirectoryArgument,
    output_directory: RunDirectoryOption,
    host: Annotated[str, typer.Option("--host", help="The address to listen on.")] = "0.0.0.0",
    port: Annotated[int, typer.Option("--port", min=0, max=65535, help="The TCP port that clients connect to.")] = 9092,
    join_timeout_s: Annotated[
        float, typer.Option("--wait", min=0, help="Seconds to wait for all clients before starting without some.")
    ] = 3600,
    round_timeout_s: Annotated[
        float, typer.Option("--round-timeout", min=1, max=1e6, help="Seconds to wait for a client's reply.")
    ] = 1800,
    round_count: RoundCountOption = None,
    seed: SeedOption = 0,
    learning_rate: LearningRateOption = None,
    initial_model: InitialModelOption = None,
    backbone: BackboneOption = None,
    use_vein_map: VeinMapOption = True,
    share_prototypes: SharePrototypesOption = True,
    use_edge_margin: EdgeMarginOption = True,
) -> None:
    """On the server: run training with the registered clients."""
    with _require_training_extra("federation", _FEDERATION_TASK):
        from fvedge.training.federation.server import ServerConfig, run_server
        from fvedge.training.fedpsfv import create_initial_networks, create_settings, get_default_backbone

    checkpoint_path = Path(initial_model) if initial_model else None
    settings = create_settings(
        round_count=round_count,
        seed=seed,
        learning_rate=learning_rate,
        backbone=backbone or get_default_backbone(initial_model == _IMAGENET, checkpoint_path),
        use_vein_map=use_vein_map,
        from_imagenet=initial_model == _IMAGENET,
        share_prototypes=share_prototypes,
        use_edge_margin=use_edge_margin,
    )
    networks = create_initial_networks(settings, checkpoint_path)
    config = ServerConfig(server_directory, host, port, join_timeout_s, round_timeout_s)
    _print_results(run_server(config, settings, networks, output_directory), output_directory)


@federation_app.command("join")
def join_server(
    source: Annotated[Path, typer.Argument(metavar="SITE", help=_SOURCE_HELP)],
    server_address: Annotated[str, typer.Option("--server", metavar="HOST:PORT", help="The server's address.")],
    certificate_path: Annotated[Path, typer.Option("--certificate", metavar="FILE", help="The server's server.pem.")],
    private_key_path: Annotated[Path, typer.Option("--key", metavar="FILE", help="This client's NAME.key.")],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="Output directory for the selected model.")
    ],
    group_size: Annotated[
        int | None, typer.Option("--blend", min=1, help=f"{_GROUP_SIZE_HELP} Default: send none.")
    ] = None,
    shared_fingers_file: SharedFingersOption = None,
    peer_key_paths: Annotated[
        list[Path] | None,
        typer.Option("--peer", metavar="NAME.pub", help="Require secure aggregation with this client. Repeatable."),
    ] = None,
    timeout_s: Annotated[
        float, typer.Option("--wait", min=0, help="Seconds to wait for an unreachable server.")
    ] = 3600,
    key_file: KeyOption = None,
    passphrase_file: PassphraseOption = None,
) -> None:
    """On a client: train in every round, and save the better model. No image is sent."""
    with _require_training_extra("federation", _FEDERATION_TASK):
        from fvedge.training.federation.client import RemoteServer, join_federation
        from fvedge.training.fedpsfv import GalleryCredentials

    selection_summary = join_federation(
        RemoteServer(server_address, certificate_path, private_key_path),
        source,
        output_directory,
        credentials=GalleryCredentials(key_file, lambda: read_passphrase(passphrase_file)),
        shared_fingers_file=shared_fingers_file,
        group_size=group_size,
        peer_key_paths=peer_key_paths or [],
        timeout_s=timeout_s,
    )
    print(selection_summary)
    _print_checkpoints(output_directory)


@contextmanager
def _require_training_extra(extra: str, task: str) -> Iterator[None]:
    """Like `require_extra`, and show the elapsed time because importing PyTorch is slow."""
    from fvedge.runtime.errors import require_extra
    from fvedge.runtime.utils.progress import show_elapsed_time

    with require_extra(extra, task), show_elapsed_time("Loading PyTorch"):
        yield


def _print_results(record: "RunRecord", output_directory: Path) -> None:
    from fvedge.training.fedpsfv import REPORT_FILE_NAME, format_selections, get_selected_directory

    if not any(record.selections.values()):
        print("Release 0.1.0 finished this run, and selected no model. Read its report before deploying the model.")
        _print_deployment_failure(output_directory)
    else:
        print(*format_selections(record), sep="\n")
        directories = {name: get_selected_directory(output_directory, record, name) for name in record.selections}
        exceptions = {name: path for name, path in directories.items() if path != output_directory and path.exists()}
        if len(directories) > 1 and not record.is_trained_model_selected:
            print(f"Not every client selected the trained model, so the model in {output_directory} is not retrained.")
        _print_checkpoints(output_directory, has_exceptions=bool(exceptions))
        for name, directory in exceptions.items():
            if not _describe_failure(directory):
                print(f"For {name}, export its selected model with: fvedge export {directory}")
    print(f"Report: {output_directory / REPORT_FILE_NAME}.")


def _print_checkpoints(output_directory: Path, has_exceptions: bool = False) -> None:
    """Print the failed checks of both models, and the export command only for a deployable selected model."""
    from fvedge.training.fedpsfv import CANDIDATE_DIRECTORY_NAME

    _print_deployment_failure(output_directory / CANDIDATE_DIRECTORY_NAME)
    if not _print_deployment_failure(output_directory):
        description = "model of the clients that are not listed below" if has_exceptions else "selected model"
        print(f"Export the {description} with: fvedge export {output_directory}")


def _print_deployment_failure(checkpoint_directory: Path) -> bool:
    """Print the checks that a checkpoint failed, and return whether it failed any."""
    if description := _describe_failure(checkpoint_directory):
        print(f"{checkpoint_directory}: {description}")
    return bool(description)


def _describe_failure(checkpoint_directory: Path) -> str | None:
    from fvedge.runtime.enrollment import describe_deployment_failure
    from fvedge.training.checkpoint import load_checkpoint

    if not checkpoint_directory.exists():  # the user may delete the candidate of a finished run
        return None
    return describe_deployment_failure(load_checkpoint(checkpoint_directory).get_metadata())
