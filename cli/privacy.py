"""The `fvedge share`, `fvedge estimate`, `fvedge audit` and `fvedge ledger` commands."""

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fvedge.cli.options import HomeOption, JsonOption

if TYPE_CHECKING:
    from fvedge.privacy import Account, Batch, LedgerEntry, Release, Report

app = typer.Typer()
ledger_app = typer.Typer(help="Show and limit the privacy budget of each subject.", no_args_is_help=True)
app.add_typer(ledger_app, name="ledger")

# Published --json keys, mapped to attribute names.
_REPORT_JSON_KEYS = {
    "epsilon": "epsilon",
    "true_epsilon": "true_epsilon",
    "redrawn": "redrawn",
    "identifying": "identifying",
    "guarantee": "guarantee",
}
_ACCOUNT_JSON_KEYS = {
    "subject": "subject",
    "releases": "release_count",
    "spent": "spent_epsilon",
    "limit": "epsilon_limit",
    "identified": "is_identified",
}
_ENTRY_JSON_KEYS = {"time": "time", "subject": "subject", "true_epsilon": "true_epsilon", "recipient": "recipient"}
_ESTIMATE_JSON_KEYS = ("mean", "standard_error", "lower_bound", "upper_bound")


@app.command("share")
def share_images(
    input_paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="Fingerprint images of one person, or one directory with a subdirectory for each subject.",
        ),
    ],
    destination: Annotated[
        str, typer.Option("--to", metavar="DIR_OR_URL", help="A directory, or an https:// URL to POST to.")
    ],
    subject: Annotated[
        str | None,
        typer.Option(
            "--subject", metavar="ID", help="The person's name, for the ledger. Omit it for a directory of subjects."
        ),
    ] = None,
    epsilon: Annotated[
        float, typer.Option("--epsilon", metavar="E", help="The privacy budget of each image, or subject of a batch.")
    ] = 1.0,
    matchable: Annotated[
        bool, typer.Option("--matchable", help="Apply only dp-rklap. The image then identifies the finger.")
    ] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Protect fingerprint images, then deliver them with a manifest.

    By default only synthetic images are delivered, which do not identify a finger. A directory of subjects is
    protected as one batch, which gives more accurate statistics. FVEDGE_SHARE_TOKEN is sent as a bearer token.
    """
    from fvedge.privacy import share

    releases, report = _protect_inputs(input_paths, subject, epsilon, matchable)
    receipt = share(releases, destination, subject=subject, home=home, token=os.environ.get("FVEDGE_SHARE_TOKEN"))
    if as_json:
        fields = _serialize_record(report, _REPORT_JSON_KEYS)
        print(json.dumps({"files": receipt.file_names, **fields, "manifest": receipt.manifest_names[0]}))
    else:
        unit = "subject" if subject is None and not matchable else "image"
        print(*receipt.file_names, f"Requested epsilon: {epsilon:g} per {unit}. {report.guarantee}", sep="\n")
    typer.echo("\n".join([f"Delivered to {receipt.recipient}", *map(_format_account, receipt.accounts)]), err=True)


@app.command("estimate")
def estimate_statistics(
    directory: Annotated[
        Path, typer.Argument(exists=True, file_okay=False, help="Images and manifests that `share` delivered.")
    ],
    epsilon: Annotated[
        float | None,
        typer.Option("--epsilon", metavar="E", help="The budget of per-image releases without a manifest."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate a sensor's mean capture statistics from delivered images, with 95% confidence intervals."""
    from fvedge.privacy import Traits, estimate_directory

    result = estimate_directory(directory, epsilon)
    columns = zip(result.means, result.standard_errors, result.lower_bounds, result.upper_bounds, strict=True)
    rows = dict(zip(Traits._fields, columns, strict=True))
    if as_json:
        attributes = {name: dict(zip(_ESTIMATE_JSON_KEYS, row, strict=True)) for name, row in rows.items()}
        counts = {"sample_count": result.sample_count, "matchable_count": result.matchable_count}
        print(json.dumps({**counts, "attributes": attributes}))
        return
    print(f"{'attribute':10}{'mean':>9}  95% interval")
    for name, (mean, _, lower_bound, upper_bound) in rows.items():
        precision = 1 if name in ("brightness", "contrast") else 3
        print(f"{name:10}{mean:9.{precision}f}  {lower_bound:.{precision}f} to {upper_bound:.{precision}f}")
    print(f"Samples: {result.sample_count}. Excluded matchable images: {result.matchable_count}.")


@app.command("audit")
def audit_dataset(
    dataset: Annotated[
        Path, typer.Argument(exists=True, file_okay=False, help="Fingerprint images, with several captures per finger.")
    ],
    report_path: Annotated[
        Path, typer.Option("--report", metavar="FILE", dir_okay=False, help="The HTML report to write.")
    ] = Path("audit.html"),
    epsilons: Annotated[
        list[float] | None,
        typer.Option("--epsilon", metavar="E", help="A budget for the baselines; repeatable. Default: 1 to 10,000."),
    ] = None,
    sample_size: Annotated[
        int, typer.Option("--sample", min=1, metavar="N", help="The number of images for the baselines.")
    ] = 40,
    as_json: JsonOption = False,
) -> None:
    """Run re-identification attacks on the releases of `share` and on the patent's baselines."""
    from fvedge.evaluation import privacy_audit
    from fvedge.runtime.utils.progress import show_elapsed_time

    privacy_audit.check_dependencies()
    report_path.parent.mkdir(parents=True, exist_ok=True)
    with show_elapsed_time("Auditing"):
        result = privacy_audit.run_audit(dataset, epsilons or privacy_audit.DEFAULT_BASELINE_EPSILONS, sample_size)
    for message in result.rejection_messages:
        typer.echo(message, err=True)
    print(json.dumps(privacy_audit.serialize_result(result)) if as_json else privacy_audit.format_summary(result))
    with show_elapsed_time("Rendering the report"):
        privacy_audit.build_page(result).write_html(report_path)
    typer.echo(f"Wrote {report_path}", err=True)


@ledger_app.command("list")
def list_accounts(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show the spent epsilon and the limit of each subject."""
    from fvedge.privacy import Ledger

    accounts = Ledger(home).list_accounts()
    if as_json:
        print(json.dumps([_serialize_record(account, _ACCOUNT_JSON_KEYS) for account in accounts]))
    else:
        print("\n".join(map(_format_account, accounts)) or "Nothing has been shared.")


@ledger_app.command("releases")
def list_releases(
    subject: Annotated[str | None, typer.Argument(help="Default: all subjects.")] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the time, the subject, the epsilon and the recipient of each release."""
    from fvedge.privacy import Ledger

    entries = Ledger(home).list_releases(subject)
    if as_json:
        print(json.dumps([_serialize_record(entry, _ENTRY_JSON_KEYS) for entry in entries]))
    else:
        print("\n".join(map(_format_entry, entries)) or "Nothing has been shared.")


@ledger_app.command("limit")
def set_limit(
    subject: str,
    epsilon: Annotated[float, typer.Argument(help="0 blocks all sharing for the subject, and inf removes the limit.")],
    home: HomeOption = None,
) -> None:
    """Set the epsilon limit of one subject. The default is 10."""
    from fvedge.privacy import Ledger

    print(_format_account(Ledger(home).set_limit(subject, epsilon)))


def _protect_inputs(
    input_paths: list[Path], subject: str | None, epsilon: float, matchable: bool
) -> tuple["list[Release] | Batch", "Report"]:
    """Protect each image of `subject`, or a directory of subjects as one batch if `subject` is None."""
    from fvedge.privacy import create_report, find_subject_images, protect, protect_batch
    from fvedge.privacy.image_files import find_image_paths, process_image
    from fvedge.runtime.errors import InvalidInputError
    from fvedge.runtime.utils.progress import track_progress

    if subject is None:
        if len(input_paths) > 1 or not input_paths[0].is_dir():
            raise InvalidInputError("--subject is required, unless PATH is one directory of subjects.")
        batch = protect_batch(find_subject_images(input_paths[0]), epsilon, matchable=matchable)
        return batch, batch.report
    report = create_report(epsilon, matchable)
    image_paths = [image for path in input_paths for image in (find_image_paths(path) if path.is_dir() else [path])]
    releases = [
        process_image(path, lambda gray: protect(gray, epsilon, matchable=matchable))
        for path in track_progress(image_paths, "Protecting", "image")
    ]
    return releases, report


def _format_account(account: "Account") -> str:
    usage = "identifying, epsilon unbounded" if account.is_identified else f"epsilon {account.spent_epsilon:g}"
    return f"{account.subject}: {account.release_count} shared, {usage}, limit {account.epsilon_limit:g}"


def _format_entry(entry: "LedgerEntry") -> str:
    usage = "identifying" if math.isinf(entry.true_epsilon) else f"epsilon {entry.true_epsilon:g}"
    return f"{entry.time}  {entry.subject}: {usage}, to {entry.recipient}"


def _serialize_record(record: "Account | LedgerEntry | Report", json_keys: dict[str, str]) -> dict[str, Any]:
    """Return the attributes under their JSON keys. JSON has no infinity, so an unbounded epsilon is None."""
    values = {key: getattr(record, attribute) for key, attribute in json_keys.items()}
    return {key: None if value == math.inf else value for key, value in values.items()}
