"""Run a federation across network namespaces: `python benchmarks/federation_network.py SITE SITE SITE --out DIR`

The server and each client have their own namespace, and a veth pair joins each client to the server. delay_proxy.py
adds the delay inside each client's namespace, because not every kernel has netem. After round 1, the last client's link
is set down for the duration of the partition. Run it as root, in the federation environment, with iproute2 installed.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from fvedge.training.checkpoint import load_checkpoint
from fvedge.training.federation import create_client_key, create_server_certificate, register_client

FVEDGE = (sys.executable, "-c", "from fvedge.cli.main import main; main()", "federation")
PORT = 9092
TIMEOUT_S = 600


class Namespace:
    """A new network namespace. `stack` kills its processes and deletes it, with its interfaces."""

    def __init__(self, stack: ExitStack, label: str) -> None:
        self.name, self._stack = f"fvedge-{os.getpid()}-{label}", stack
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", self.name], check=True)
        self.run_ip("link set lo up")

    def run_ip(self, arguments: str) -> None:
        subprocess.run(["ip", "-netns", self.name, *arguments.split()], check=True)

    def start_process(self, *command: object, **options: object) -> subprocess.Popen:
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        process = subprocess.Popen(["ip", "netns", "exec", self.name, *map(str, command)], env=environment, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


def connect_namespaces(server: Namespace, client: Namespace, index: int) -> str:
    """Create the veth pair `veth<index>`, and return the server's address on it."""
    server.run_ip(f"link add name veth{index} type veth peer name veth{index} netns {client.name}")
    for host_number, namespace in enumerate((server, client), 1):
        namespace.run_ip(f"address add 10.0.{index}.{host_number}/24 dev veth{index}")
        namespace.run_ip(f"link set veth{index} up")
    return f"10.0.{index}.1"


def main(
    sources: Annotated[list[Path], typer.Argument(metavar="SITE...")],
    directory: Annotated[Path, typer.Option("--out", help="A new directory for the keys, logs and models.")],
    delay_s: Annotated[float, typer.Option("--delay", help="One-way delay in seconds.")] = 0.05,
    partition_s: Annotated[float, typer.Option("--partition", help="Duration in seconds.")] = 120,
    round_count: Annotated[int, typer.Option("--rounds", min=2)] = 2,
) -> None:
    """Print the server's output with timestamps, and check that every client ends with the same trained model."""
    names = [f"site{index}" for index in range(len(sources))]
    certificate_path = create_server_certificate(directory / "server", ["127.0.0.1"])
    key_paths = {name: create_client_key(name, directory) for name in names}
    for _, public_key_path in key_paths.values():
        register_client(directory / "server", public_key_path)

    with ExitStack() as stack:
        start_time, server_namespace, clients = time.monotonic(), Namespace(stack, "server"), []
        for index, (name, source) in enumerate(zip(names, sources, strict=True)):
            namespace = Namespace(stack, name)
            server_host = connect_namespaces(server_namespace, namespace, index)
            namespace.start_process(
                sys.executable, Path(__file__).with_name("delay_proxy.py"), PORT, server_host, delay_s
            )
            options = [f"--peer={key_paths[other][1]}" for other in names if other != name]
            options += [
                f"--server=127.0.0.1:{PORT}",
                f"--certificate={certificate_path}",
                f"--key={key_paths[name][0]}",
            ]
            options += [f"--out={directory / name}", f"--wait={TIMEOUT_S}"]
            log_file = stack.enter_context((directory / f"{name}.log").open("w"))
            clients.append(namespace.start_process(*FVEDGE, "join", source, *options, stdout=log_file, stderr=log_file))
        options = [f"--out={directory / 'output'}", f"--rounds={round_count}", f"--wait={TIMEOUT_S}"]
        server = server_namespace.start_process(
            *FVEDGE,
            "serve",
            directory / "server",
            *options,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for line in server.stdout:
            print(f"{time.monotonic() - start_time:4.0f} s  {line}", end="", flush=True)
            if line.startswith("Round 1 of"):
                print(f"        Partitioning {names[-1]} for {partition_s:g} s.", flush=True)
                link_command = f"ip link set veth{len(names) - 1}"
                server_namespace.start_process(
                    "sh", "-c", f"{link_command} down; sleep {partition_s}; {link_command} up"
                )
        exit_codes = [process.wait(TIMEOUT_S) for process in (server, *clients)]
    if any(exit_codes):
        sys.exit(f"Exit codes of the server and the clients: {exit_codes}; see the logs in {directory}.")

    expected, *models = (load_checkpoint(directory / name / "candidate").state_dict() for name in ("output", *names))
    equal_count = sum(all(tensor.equal(expected[key]) for key, tensor in model.items()) for model in models)
    result = json.loads((directory / "output" / "run.json").read_text())["run"]["rounds"][1][names[0]]
    print(f"{equal_count} of {len(names)} clients have the server's trained model.")
    print(f"Round 1, {names[0]}: {result['bytes_down']:,} bytes received, {result['bytes_up']:,} bytes sent.")
    sys.exit(equal_count != len(names))


if __name__ == "__main__":
    typer.run(main)
