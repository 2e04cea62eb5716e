"""Errors raised during federated training."""

from fvedge.runtime.errors import FvedgeError, InvalidInputError


class TrainingError(FvedgeError):
    """A training run cannot continue, for example because the loss diverged or no client replied."""


class InvalidMessageError(InvalidInputError):
    """A message from the server or from a client is malformed, or contains values out of range."""
