"""Schema of `fvedge.toml`. The field names are the documented TOML keys."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, ValidationInfo

from fvedge.service.card_formats import CARD_FORMATS

DEFAULT_CONSOLE_PORT = 8470
DEFAULT_NATS_PORT = 4222

_OSDP_DEFAULT_KEY = bytes(range(0x30, 0x40)).hex()

_SectionT = TypeVar("_SectionT", bound=BaseModel)


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback IP address or "localhost". Host names are not resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_server_address(address: str) -> tuple[str, str, int]:
    """Split [nats://|tls://]HOST[:PORT] into the scheme, the host and the port, or raise `ValueError`."""
    match = re.fullmatch(r"(?:(nats|tls)://)?(?:([\w.-]+)|\[([0-9A-Fa-f:.]+)\])(?::([0-9]{1,5}))?", address, re.ASCII)
    if not match or not 0 < (port := int(match[4] or DEFAULT_NATS_PORT)) <= 65535:
        raise ValueError("should be a list of HOST or HOST:PORT, without credentials")
    return match[1] or "nats", match[2] or match[3], port


def _validate_sync_servers(addresses: list[str], info: ValidationInfo) -> list[str]:
    hosts = [parse_server_address(address)[1] for address in addresses]
    if not (all(map(is_loopback, hosts)) or (info.data.get("username") and info.data.get("password"))):
        raise ValueError("should be on loopback unless sync.username and sync.password are set")
    return addresses


def _resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the directory of the configuration file, which is the validation context."""
    if "\0" in str(path):
        raise ValueError("should be a path without NUL characters")
    return Path(info.context or "", path)


def _validate_osdp_key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[0-9A-Fa-f]{32}", key.get_secret_value()):
        raise ValueError("should be 32 hexadecimal digits")
    if key.get_secret_value().lower() == _OSDP_DEFAULT_KEY:
        raise ValueError("should be a secret, got the published OSDP default key")
    if not int(key.get_secret_value(), 16):
        raise ValueError("should be a secret, got only zeros")
    return key


def _validate_install_mode(is_enabled: bool, info: ValidationInfo) -> bool:
    if is_enabled and info.data.get("key"):
        raise ValueError("should be false if osdp.key is set")
    return is_enabled


def _validate_feedback_line(line_offset: int, info: ValidationInfo) -> int:
    if line_offset == info.data.get("line"):
        raise ValueError("should differ from relay.line")
    return line_offset


def _validate_facility_code(facility_code: int, info: ValidationInfo) -> int:
    format_name = info.data.get("format", "")
    card_format = CARD_FORMATS.get(format_name)
    if card_format and facility_code >> card_format.facility_bit_count:
        raise ValueError(f"should be at most {2**card_format.facility_bit_count - 1} in format {format_name}")
    return facility_code


def _require_pattern(pattern: str, description: str) -> AfterValidator:
    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should be {description}")
        return text

    return AfterValidator(validate_text)


_FilePath = Annotated[Path, Field(strict=False), AfterValidator(_resolve_relative_path)]
_PortNumber = Annotated[int, Field(ge=1, le=65535)]
_TextLine = Annotated[str, _require_pattern(r"[^\x00-\x1f]+", "a non-empty string without control characters")]
_ImageDimension = Annotated[int, Field(ge=32, le=4096)]
_PixelFormat = Annotated[str, _require_pattern(r"[A-Za-z0-9 ]{3,4}", "a FourCC code such as GREY, Y16 or MJPG")]
# A URL is rejected, because error messages contain the host, and a URL may contain a password.
_HostName = Annotated[
    str,
    _require_pattern(
        r"[\w.-]+|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(%[\w.-]+)?",
        "a host name or an IP address, without a scheme, credentials or a port",
    ),
]
_VendorCode = Annotated[str, _require_pattern(r"(?i)[0-9A-F]{2}([-:]?[0-9A-F]{2}){2}", "an OUI such as AC-DE-48")]
_MqttTopic = Annotated[str, _require_pattern(r"[^\x00-\x1f#+$]+", "a topic without #, + or $")]


class _StrictModel(BaseModel):
    # Strict mode disables type coercion, so that active_low = "no" is an error.
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, hide_input_in_errors=True)


class CameraConfig(_StrictModel):
    """The `[camera]` section. None selects the default of `Camera`.

    Attributes:
        source: Any source that `Camera` accepts.
        exposure: Exposure in driver units. Setting it disables auto exposure.
        gain: Gain in driver units.
        resolution: [width, height] in pixels.
        pixel_format: FourCC code.
    """

    source: Annotated[int, Field(ge=0, le=9999)] | _TextLine = Field(default=0, repr=False)  # may contain a password
    exposure: float | None = None
    gain: float | None = None
    resolution: Annotated[list[_ImageDimension], Field(min_length=2, max_length=2)] | None = None
    pixel_format: _PixelFormat | None = None


class DoorConfig(_StrictModel):
    """The `[door]` section.

    Attributes:
        name: Name of this door in access groups and in the site.
        time_zone: IANA time zone of schedules and validity dates.
        fpir: Target false positive identification rate. None selects the recognizer's default.
        backend: Inference backend. None selects the fastest available.
        pause_after: Number of consecutive unknown fingers that starts a lockout.
        pause_seconds: Duration of the lockout.
        log_days: Retention period of the event log.
        reader_name: Name of this reader in its decisions.
    """

    name: _TextLine | None = None
    time_zone: _TextLine | None = None
    fpir: Annotated[float, Field(gt=0, le=0.1)] | None = None
    backend: _TextLine | None = None
    pause_after: Annotated[int, Field(ge=1)] = 5
    pause_seconds: Annotated[float, Field(ge=0, le=3600)] = 30
    log_days: Annotated[float, Field(gt=0, le=36500)] = 90
    reader_name: _TextLine | None = None


class RelayConfig(_StrictModel):
    """The `[relay]` section.

    Attributes:
        chip: Path of the GPIO character device.
        line: Line offset on that chip.
        active_low: Whether a low level unlocks. Required, because the wrong polarity holds the lock open.
        seconds: Duration of the unlock pulse.
        feedback_line: Offset of an input on the same chip that is active while the relay is unlocked, or None.
        feedback_active_low: Whether that input is active at a low level.
    """

    chip: _TextLine = "/dev/gpiochip0"
    line: Annotated[int, Field(ge=0, le=65535)]
    active_low: bool
    seconds: Annotated[float, Field(gt=0, le=60)] = 3
    feedback_line: Annotated[int, Field(ge=0, le=65535), AfterValidator(_validate_feedback_line)] | None = None
    feedback_active_low: bool = False


class MqttConfig(_StrictModel):
    """The `[mqtt]` section.

    Attributes:
        host: Host name or address of the broker.
        port: None selects 8883 with TLS and 1883 without.
        topic: Prefix of the event and status topics.
        username: User name for the broker.
        password: Password for the broker.
        tls: None enables TLS unless `host` is loopback and `ca_file` is not set.
        ca_file: PEM file of trusted certificates. None selects the system trust store.
    """

    host: _HostName
    port: _PortNumber | None = None
    topic: _MqttTopic = "fvedge"
    username: _TextLine | None = None
    password: SecretStr | None = None
    tls: bool | None = None
    ca_file: _FilePath | None = None


class OsdpConfig(_StrictModel):
    """The `[osdp]` section.

    Attributes:
        port: Path of the serial device.
        key: Secure channel base key, as 32 hexadecimal digits. None uses the key that the panel has set.
        address: Address of this reader on the bus.
        baud_rate: Speed of the serial line.
        format: Wiegand card format.
        facility: Facility code sent with each card number.
        install_mode: Whether a panel may set the first key, using the published default key.
        vendor_code: IEEE OUI of the device's manufacturer. The default is locally administered.
        model_number: The manufacturer's model number.
        serial_number: None derives one from the board's serial number or the machine ID.
    """

    port: _TextLine
    key: Annotated[SecretStr, AfterValidator(_validate_osdp_key)] | None = None
    address: Annotated[int, Field(ge=0, le=126)] = 0
    baud_rate: Literal[9600, 19200, 38400, 57600, 115200, 230400] = 9600
    format: Literal["H10301", "H10302", "H10304", "H10306"] = "H10301"
    facility: Annotated[int, Field(ge=0), AfterValidator(_validate_facility_code)] = 0
    install_mode: Annotated[bool, AfterValidator(_validate_install_mode)] = False
    vendor_code: _VendorCode = "02-46-56"
    model_number: Annotated[int, Field(ge=0, le=255)] = 1
    serial_number: Annotated[int, Field(ge=1, lt=2**32)] | None = None


class ConsoleConfig(_StrictModel):
    """The `[console]` section.

    Attributes:
        enabled: Whether to listen on a TCP port.
        host: Address to bind.
        port: TCP port to bind.
        names: Additional host names that browsers use for the console.
        certificate: PEM certificate. None selects a self-signed one, or no TLS on loopback.
        private_key: PEM private key of `certificate`.
    """

    enabled: bool = True
    host: _HostName = "127.0.0.1"
    port: _PortNumber = DEFAULT_CONSOLE_PORT
    names: list[_TextLine] = []
    certificate: _FilePath | None = None
    private_key: _FilePath | None = None


class SyncConfig(_StrictModel):
    """The `[sync]` section, which `fvedge sync init` and `fvedge sync join` write.

    Attributes:
        username: User name for the servers. Required unless all are on loopback.
        password: Password for the servers.
        ca_file: PEM file of trusted certificates. None selects the system trust store.
        servers: The NATS servers. TLS is used, except on loopback without `ca_file` or the scheme tls://.
    """

    username: _TextLine | None = None
    password: SecretStr | None = None
    ca_file: _FilePath | None = None
    servers: Annotated[list[str], Field(min_length=1, max_length=16), AfterValidator(_validate_sync_servers)]


class Config(_StrictModel):
    """The contents of `fvedge.toml`, with one attribute for each section. An output that is None is disabled."""

    camera: CameraConfig = CameraConfig()
    door: DoorConfig = DoorConfig()
    console: ConsoleConfig = ConsoleConfig()
    relay: RelayConfig | None = None
    mqtt: MqttConfig | None = None
    osdp: OsdpConfig | None = None
    sync: SyncConfig | None = None

    def apply_overrides(
        self,
        *,
        source: int | str | None = None,
        backend: str | None = None,
        fpir: float | None = None,
        port: int | None = None,
    ) -> "Config":
        """Apply command-line options. None keeps the configured value, and values are not validated here.

        Args:
            source: Replaces `camera.source`.
            backend: Replaces `door.backend`.
            fpir: Replaces `door.fpir`.
            port: Replaces `console.port`. 0 selects an ephemeral port.

        Returns:
            A modified copy.
        """
        return _replace_fields(
            self,
            camera=_replace_fields(self.camera, source=source),
            door=_replace_fields(self.door, backend=backend, fpir=fpir),
            console=_replace_fields(self.console, port=port),
        )


def _replace_fields(section: _SectionT, **values: object) -> _SectionT:
    """Copy `section` with those `values` that are not None."""
    return section.model_copy(update={name: value for name, value in values.items() if value is not None})
