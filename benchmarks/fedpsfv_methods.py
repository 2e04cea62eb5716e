"""The plain network of the FedPSFV paper, and the training methods that the paper compares.

The paper gives no input size, optimizer or augmentation. All methods use the values here, which were not tuned.
"""

import copy
import math
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional

from fvedge.runtime.inference import EMBEDDING_SIZE
from fvedge.runtime.sobel import enhance
from fvedge.training.fedpsfv import equations
from fvedge.training.models.encoder import PAPER_BACKBONE, TIMM_MODELS

INPUT_SHAPE = (32, 96)
BATCH_SIZE = 32
LEARNING_RATE = 1e-3  # AdamW, with a cosine decay over the rounds
AFFINE_DEVIATIONS = ((0.03, 0.02, 0.06), (0.04, 0.04, 0.08))  # of the augmentation matrix, in grid coordinates
MOON_WEIGHT, MOON_TEMPERATURE = 1.0, 0.5
DITTO_WEIGHT = 0.1  # lambda, of the squared distance between the personal and the global weights


@dataclass(frozen=True)
class Method:
    """A row of the paper's tables.

    Attributes:
        title: The row's label.
        topology: "federated", "local" or "centralized".
        margin: The quality measure of the margin loss: "edge" (with the Sobel step) or "norm" (AdaFace).
            None is plain softmax.
        share_prototypes: Whether each classifier is extended with the other clients' prototypes.
        regularizer: "moon", "ditto" or None.
    """

    title: str
    topology: str = "federated"
    margin: str | None = None
    share_prototypes: bool = False
    regularizer: str | None = None


@cache
def load_imagenet_weights():
    """Query the Hugging Face Hub once, without advancing the random number generator."""
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(TIMM_MODELS[PAPER_BACKBONE], pretrained=True, in_chans=1).state_dict()


def create_network():
    """Return MobileNetV3-Large with ImageNet weights, global pooling and a linear embedding."""
    backbone = timm.create_model(TIMM_MODELS[PAPER_BACKBONE], in_chans=1)
    backbone.load_state_dict(load_imagenet_weights())
    network = nn.Sequential(
        *(backbone.conv_stem, backbone.bn1, backbone.blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Linear(backbone.num_features, EMBEDDING_SIZE, bias=False), nn.BatchNorm1d(EMBEDDING_SIZE)),
    )
    for layer in network.modules():
        # The depthwise kernels are 2% of the weights, and their gradients would double the time on an AVX2 CPU.
        if isinstance(layer, nn.Conv2d) and layer.groups > 1:
            layer.requires_grad_(False)
    return network.to(memory_format=torch.channels_last)


class ImageSet:
    """The standardized inputs, class labels and quality scores of a list of fingers."""

    def __init__(self, fingers, method):
        rois = [roi for finger in fingers for roi in finger.rois]
        channels = (enhance(roi)[int(method.margin == "edge")] for roi in rois)
        resized = [cv2.resize(channel, INPUT_SHAPE[::-1], interpolation=cv2.INTER_AREA) for channel in channels]
        self.inputs = functional.instance_norm(torch.from_numpy(np.array(resized))[:, None])
        self.labels = torch.repeat_interleave(torch.tensor([len(finger.rois) for finger in fingers]))
        self.qualities = equations.compute_finger_qualities(rois, self.labels)

    @torch.no_grad()
    def compute_embeddings(self, network):
        """Return the unit embedding of each image."""
        network.eval()
        return functional.normalize(torch.cat([network(batch) for batch in self.inputs.split(BATCH_SIZE)]))

    def compute_prototypes(self, network):
        """FedPSFV Eq. 6."""
        return equations.compute_class_means(self.compute_embeddings(network), self.labels)

    def generate_batches(self, generator):
        """Yield the augmented inputs and the labels of one epoch."""
        order = torch.randperm(len(self.labels), generator=generator)
        for indices in order.tensor_split(math.ceil(len(order) / BATCH_SIZE)):
            deviations = torch.randn(len(indices), 2, 3, generator=generator) * torch.tensor(AFFINE_DEVIATIONS)
            inputs = self.inputs[indices]
            grid = functional.affine_grid(torch.eye(2, 3) + deviations, inputs.shape, align_corners=False)
            yield functional.grid_sample(inputs, grid, padding_mode="border", align_corners=False), self.labels[indices]


class Learner(nn.Module):
    """A client's network, with a randomly initialized classifier that stays on the client."""

    def __init__(self, network, images, method):
        super().__init__()
        self.network, self.images, self.method = copy.deepcopy(network), images, method
        self.classifier = nn.Parameter(0.01 * torch.randn(len(images.qualities), EMBEDDING_SIZE))

    def train_epoch(self, learning_rate, generator, remote_prototypes, compute_penalty=None):
        """Train for one epoch, and return the mean loss. `compute_penalty` takes the inputs and their features."""
        parameters = [parameter for parameter in self.train().parameters() if parameter.requires_grad]
        optimizer, losses = torch.optim.AdamW(parameters, learning_rate, fused=True), []
        for inputs, labels in self.images.generate_batches(generator):
            features = self.network(inputs)
            loss = self._compute_loss(features, labels, remote_prototypes)
            optimizer.zero_grad()
            (loss + compute_penalty(inputs, features) if compute_penalty else loss).backward()
            optimizer.step()
            losses.append(loss.item())
        return float(np.mean(losses))

    def _compute_loss(self, features, labels, remote_prototypes):
        if self.method.margin is None:
            return functional.cross_entropy(features @ self.classifier.T, labels)
        qualities = self.images.qualities[labels] if self.method.margin == "edge" else features.detach().norm(dim=1)
        indicator, no_duplicates = (
            equations.compute_quality_indicator(qualities),
            torch.full((len(remote_prototypes),), -1),
        )
        return equations.compute_edge_adavein_loss(
            features, labels, indicator, self.classifier, remote_prototypes, no_duplicates
        )


class Experiment(nn.Module):
    """The state of one method's run. Its `state_dict` and `prototypes` are enough to resume it."""

    def __init__(self, method, datasets, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.method, self.seed, self.global_network = method, seed, create_network()
        finger_lists = [dataset.training_fingers + dataset.validation_fingers for dataset in datasets]
        if method.topology == "centralized":
            finger_lists = [[finger for fingers in finger_lists for finger in fingers]]
        image_sets = [ImageSet(fingers, method) for fingers in finger_lists]
        self.learners = nn.ModuleList(Learner(self.global_network, images, method) for images in image_sets)
        self.personal_learners = nn.ModuleList(
            Learner(self.global_network, images, method) for images in image_sets if method.regularizer == "ditto"
        )
        self.prototypes = [torch.zeros(0, EMBEDDING_SIZE) for _ in image_sets]

    def get_client_network(self, client_index):
        """Return the network that a client would deploy."""
        if self.method.topology == "local":
            return self.learners[client_index].network
        return self.personal_learners[client_index].network if self.personal_learners else self.global_network

    def run_round(self, round_index, round_count):
        """Train each client for one epoch and average the weights. Return each client's loss."""
        learning_rate = LEARNING_RATE * (1 + math.cos(math.pi * round_index / round_count)) / 2
        losses = []
        for index, learner in enumerate(self.learners):
            generator = torch.Generator().manual_seed(hash((self.seed, round_index, index)) % 2**32)
            remote = torch.cat([self.prototypes[0][:0], *self.prototypes[:index], *self.prototypes[index + 1 :]])
            penalty = self._create_moon_penalty(learner) if self.method.regularizer == "moon" else None
            if self.method.topology != "local":
                learner.network.load_state_dict(self.global_network.state_dict())
            losses.append(learner.train_epoch(learning_rate, generator, remote, penalty))
            if self.personal_learners:
                personal = self.personal_learners[index]
                personal.train_epoch(learning_rate, generator, remote, self._create_ditto_penalty(personal))
        if self.method.share_prototypes:
            self.prototypes = [learner.images.compute_prototypes(learner.network) for learner in self.learners]
        weights = [learner.network.state_dict() for learner in self.learners]
        image_counts = [len(learner.images.labels) for learner in self.learners]
        self.global_network.load_state_dict(equations.average_weights(weights, image_counts))
        return losses

    def _create_moon_penalty(self, learner):
        """Return MOON's contrastive term: toward the global features, and away from the previous local ones."""
        networks = self.global_network.eval(), copy.deepcopy(learner.network).eval()

        def compute_penalty(inputs, features):
            with torch.no_grad():
                targets = torch.stack([network(inputs) for network in networks], 1)
            logits = functional.cosine_similarity(features[:, None], targets, 2) / MOON_TEMPERATURE
            return -MOON_WEIGHT * logits.log_softmax(1)[:, 0].mean()

        return compute_penalty

    def _create_ditto_penalty(self, learner):
        """Return Ditto's proximal term."""
        pairs = list(zip(learner.network.parameters(), self.global_network.parameters(), strict=True))

        def compute_penalty(_inputs, _features):
            distances = (functional.mse_loss(personal, shared.detach(), reduction="sum") for personal, shared in pairs)
            return DITTO_WEIGHT / 2 * sum(distances)

        return compute_penalty
