"""Building blocks shared by the networks."""

from typing import Any, ClassVar

from torch import Tensor, nn


def make_conv_bn_relu(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    """Return a same-padded convolution followed by batch normalization and ReLU. Arguments are those of Conv2d."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class StoredNameModule(nn.Module):
    """A module whose state dict keys are fixed by a file format, independently of its attribute names.

    Attributes:
        STORED_NAMES: For each attribute whose name differs, the name that format 1 checkpoints use.
    """

    STORED_NAMES: ClassVar[dict[str, str]] = {}

    def __init__(self) -> None:
        super().__init__()
        self.register_state_dict_post_hook(_apply_stored_names)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_apply_attribute_names)  # type: ignore[no-untyped-call]


def _apply_stored_names(module: StoredNameModule, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _rename_keys(state, prefix, module.STORED_NAMES)


def _apply_attribute_names(module: StoredNameModule, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _rename_keys(state, prefix, {stored: attribute for attribute, stored in module.STORED_NAMES.items()})


def _rename_keys(state: dict[str, Tensor], prefix: str, new_names: dict[str, str]) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        name, separator, remainder = key.removeprefix(prefix).partition(".")
        state[f"{prefix}{new_names.get(name, name)}{separator}{remainder}"] = state.pop(key)
