"""FedPSFV federated training: the client step, the server step and a resumable run, independent of the transport."""

from fvedge.training.fedpsfv.client import Client
from fvedge.training.fedpsfv.dataset import (
    ClientDataset,
    FingerImages,
    GalleryCredentials,
    load_client_datasets,
    read_shared_fingers,
)
from fvedge.training.fedpsfv.errors import InvalidMessageError, TrainingError
from fvedge.training.fedpsfv.messages import ModelComparison, ModelSelection, ValidationMetrics
from fvedge.training.fedpsfv.networks import create_final_networks, create_initial_networks, get_default_backbone
from fvedge.training.fedpsfv.prototype_aggregation import PrototypeAggregator
from fvedge.training.fedpsfv.report import format_client_round, format_selection, format_selections
from fvedge.training.fedpsfv.run import (
    CANDIDATE_DIRECTORY_NAME,
    REPORT_FILE_NAME,
    TrainingRun,
    Transport,
    check_files_absent,
    get_selected_directory,
    lock_output_directory,
)
from fvedge.training.fedpsfv.server import ClientFailure, RunRecord, SecureAggregate, TooFewClientsError
from fvedge.training.fedpsfv.settings import Settings, create_settings
from fvedge.training.fedpsfv.simulation import load_simulation_datasets, run_simulation
from fvedge.training.fedpsfv.validation import compute_pair_scores, extract_templates

__all__ = [
    "CANDIDATE_DIRECTORY_NAME",
    "REPORT_FILE_NAME",
    "Client",
    "ClientDataset",
    "ClientFailure",
    "FingerImages",
    "GalleryCredentials",
    "InvalidMessageError",
    "ModelComparison",
    "ModelSelection",
    "PrototypeAggregator",
    "RunRecord",
    "SecureAggregate",
    "Settings",
    "TooFewClientsError",
    "TrainingError",
    "TrainingRun",
    "Transport",
    "ValidationMetrics",
    "check_files_absent",
    "compute_pair_scores",
    "create_final_networks",
    "create_initial_networks",
    "create_settings",
    "extract_templates",
    "format_client_round",
    "format_selection",
    "format_selections",
    "get_default_backbone",
    "get_selected_directory",
    "load_client_datasets",
    "load_simulation_datasets",
    "lock_output_directory",
    "read_shared_fingers",
    "run_simulation",
]
