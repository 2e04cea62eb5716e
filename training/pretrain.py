"""Train the finger detector and the encoder on synthetic fingers: `python -m fvedge.training.pretrain --out DIR`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import cv2
import torch
import typer
from torch import Tensor
from torch.utils.data import DataLoader

from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import create_progress_bar
from fvedge.training import pretraining_loops as loops
from fvedge.training.checkpoint import Networks, load_checkpoint, save_checkpoint
from fvedge.training.models import BACKBONES, COMPACT_BACKBONE
from fvedge.training.synthetic_data import render_detector_group, render_encoder_group

GroupRenderer = Callable[[int], tuple[Array, ...]]

WHITENING_GROUP_COUNT = 400
DISTILLATION_LEARNING_RATE = 5e-3


def pretrain(
    output_directory: Annotated[Path, typer.Option("--out", help="Directory for the checkpoint.")],
    backbone: Annotated[str, typer.Option("--encoder", help=f"One of: {', '.join(BACKBONES)}.")] = COMPACT_BACKBONE,
    start: Annotated[Path | None, typer.Option(help="Checkpoint to continue from.")] = None,
    teacher: Annotated[Path | None, typer.Option(help="Checkpoint to distill, and to copy the detector from.")] = None,
    detector_steps: Annotated[int, typer.Option(help="Training steps of the detector, without a teacher.")] = 7000,
    distillation_steps: Annotated[int, typer.Option(help="Distillation steps, with a teacher.")] = 9000,
    encoder_steps: Annotated[int, typer.Option(help="Contrastive training steps of the encoder.")] = 6000,
    dataset_size: Annotated[int, typer.Option(help="Groups (sensors) to render, at 2 MB of memory each.")] = 2400,
    group_count: Annotated[int, typer.Option("--groups", help="Groups in each batch.")] = 2,
    worker_count: Annotated[int, typer.Option("--workers", help="Rendering processes.")] = 1,
    learning_rate: Annotated[float, typer.Option("--rate", help="Peak learning rate.")] = 2e-3,
    seed: Annotated[int, typer.Option(help="Seed of the initial weights and the training data.")] = 0,
) -> None:
    """Train the finger detector and the encoder on synthetic fingers, on a GPU if one is available."""
    if backbone not in BACKBONES:
        raise typer.BadParameter(f"--encoder must be one of {', '.join(BACKBONES)}, got {backbone!r}.")
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    render_dataset = partial(_render_dataset, worker_count=worker_count, device=device)
    networks = _move_networks(load_checkpoint(start) if start else Networks(imagenet=True, kind=backbone), device)
    teacher_networks = _move_networks(load_checkpoint(teacher), device) if teacher else None

    if teacher_networks:
        networks.detector = teacher_networks.detector
    elif detector_steps:
        detector_dataset = render_dataset(partial(render_detector_group, seed), detector_steps)
        loops.train_detector(networks.detector, detector_dataset, detector_steps, group_count, learning_rate)
        save_checkpoint(networks, output_directory, half=True)

    encoder = networks.encoder
    encoder.reset_whitening()
    (groups,) = render_dataset(partial(render_encoder_group, seed), dataset_size)
    if teacher_networks:
        maps = loops.compute_teacher_maps(teacher_networks.encoder, groups)
        loops.distill_encoder(encoder, groups, maps, distillation_steps, group_count, DISTILLATION_LEARNING_RATE)
    loops.train_encoder(encoder, groups, encoder_steps, group_count, learning_rate)
    loops.fit_whitening(encoder, groups[:WHITENING_GROUP_COUNT])
    save_checkpoint(networks, output_directory, half=True)


def _move_networks(networks: Networks, device: torch.device) -> Networks:
    networks.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return networks


class _GroupDataset(torch.utils.data.Dataset[tuple[Array, ...]]):
    def __init__(self, render_group: GroupRenderer) -> None:
        self._render_group = render_group

    def __getitem__(self, index: int) -> tuple[Array, ...]:
        cv2.setNumThreads(1)
        return self._render_group(index)


def _render_dataset(render_group: GroupRenderer, size: int, worker_count: int, device: torch.device) -> list[Tensor]:
    """Render `size` groups, and stack each of their arrays on `device`."""
    loader = DataLoader(_GroupDataset(render_group), None, sampler=range(size), num_workers=worker_count)
    dataset: list[Tensor] = []
    for index, tensors in enumerate(create_progress_bar("Rendering", "group", size, loader)):
        dataset = dataset or [tensor.new_empty((size, *tensor.shape), device=device) for tensor in tensors]
        for stack, tensor in zip(dataset, tensors, strict=True):
            stack[index] = tensor
    return dataset


if __name__ == "__main__":
    typer.run(pretrain)
