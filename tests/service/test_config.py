import re
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fvedge.runtime import ConfigurationError, InvalidInputError
from fvedge.service import config as config_module
from fvedge.service.config import Config, check_configured_card, load_config

OSDP_SECTION = '[osdp]\nport = "/dev/ttyUSB0"\n'
MQTT_SECTION = '[mqtt]\nhost = "localhost"\nca_file = "ca.pem"\n'
CONFIG_TEMPLATE = (Path(config_module.__file__).parents[1] / "assets" / "fvedge.toml").read_text()
PUBLISHED_KEYS = {
    "sync": ["username", "password", "ca_file", "servers"],
    "camera": ["source", "exposure", "gain", "resolution", "pixel_format"],
    "door": ["name", "time_zone", "fpir", "backend", "pause_after", "pause_seconds", "log_days", "reader_name"],
    "console": ["enabled", "host", "port", "names", "certificate", "private_key"],
    "relay": ["chip", "line", "active_low", "seconds", "feedback_line", "feedback_active_low"],
    "mqtt": ["host", "port", "topic", "username", "password", "tls", "ca_file"],
    "osdp": [
        "port",
        "key",
        "address",
        "baud_rate",
        "format",
        "facility",
        "install_mode",
        "vendor_code",
        "model_number",
        "serial_number",
    ],
}


@pytest.fixture
def parse_config(tmp_path):
    def write_and_load(content):
        (tmp_path / "fvedge.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path)

    return write_and_load


def test_config_keys_match_published_keys():
    actual_keys = {
        section: list((get_args(field.annotation) or (field.annotation,))[0].model_fields)
        for section, field in Config.model_fields.items()
    }
    assert actual_keys == PUBLISHED_KEYS


def test_load_config_returns_defaults_without_file(tmp_path):
    assert load_config(tmp_path) == Config()


def test_load_config_rejects_missing_explicit_path(tmp_path):
    with pytest.raises(ConfigurationError, match="Cannot read"):
        load_config(tmp_path, tmp_path / "other.toml")


def test_config_template_contains_only_valid_keys(parse_config):
    uncommented = re.sub(r"^# (\[|\w+ =)", r"\1", CONFIG_TEMPLATE, flags=re.MULTILINE)
    config = parse_config(re.sub(r"\$\w+", '"0"', uncommented).replace('key = ""', f'key = "{"ab" * 16}"'))
    assert (config.camera.resolution, config.relay.line, config.osdp.format) == ([640, 480], 17, "H10301")


def test_load_config_accepts_bom_and_crlf(parse_config):
    assert parse_config("\ufeff" + MQTT_SECTION.replace("\n", "\r\n")) == parse_config(MQTT_SECTION)


def test_load_config_resolves_paths_relative_to_file(parse_config, tmp_path):
    assert parse_config(MQTT_SECTION).mqtt.ca_file == tmp_path / "ca.pem"


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [("camera", "source", "day.avi"), ("door", "backend", "cpu"), ("door", "fpir", 0.01), ("console", "port", 0)],
)
def test_override_replaces_only_its_key(parse_config, section, key, value):
    config = parse_config("[door]\nfpir = 0.05\n" + MQTT_SECTION)
    expected = config.model_dump()
    expected[section][key] = value
    assert config.apply_overrides(**{key: value}).model_dump() == expected


def test_override_rejects_unknown_option():
    with pytest.raises(TypeError):
        Config().apply_overrides(camera="day.avi")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("[relay]\nline = 1\nactive_lwo = true", "relay.active_lwo is not a setting; use active_low"),
        ("[relay]\nline = 1", "relay.active_low is missing"),
        ('[relay]\nline = 1\nactive_low = "no"', "relay.active_low should be a valid boolean"),
        (
            "[relay]\nline = 1\nactive_low = true\nseconds = 3000",
            "relay.seconds should be less than or equal to 60, got 3000",
        ),
        ("[relay]\nline = 1\nactive_low = true\nrex_line = 2", "relay.rex_line is not a setting; remove it"),
        ("[relay]\nline = 1\nactive_low = true\nfeedback_line = 1", "relay.feedback_line should differ"),
        ('[mqtt]\nhost = "mqtt://front:secret@broker"', "mqtt.host should be a host name"),
        (OSDP_SECTION + f'key = "{"ab" * 16}"\ninstall_mode = true', "osdp.install_mode should be false"),
        (OSDP_SECTION + f'key = "{"00" * 16}"', "osdp.key should be a secret"),
        (OSDP_SECTION + 'vendor_code = "ACME"', "osdp.vendor_code should be an OUI"),
        ("[rellay]", "rellay is not a setting; use relay"),
        ("relay = 17", "relay should be a section"),
        ("[door]\nfpir = nan", "door.fpir"),
        ("[camera]\nsource = 1.5", "camera.source"),
        ('[mqtt]\nhost = "a"\ntopic = "doors/#"', "mqtt.topic"),
        (OSDP_SECTION + 'key = "abc"', "osdp.key should be 32 hexadecimal digits"),
        (OSDP_SECTION + 'key = "303132333435363738393a3b3c3d3e3f"', "osdp.key should be a secret"),
        (OSDP_SECTION + f'key = "{"ab" * 16}"\nfacility = 256', "osdp.facility should be at most 255"),
        ("[door]\nfpir = 0,1", "line 2"),
        ("[door]".encode("utf-16"), "save it as UTF-8"),
        ("#" * 70_000, "exceeds 64 KB"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_load_config_error_identifies_cause(parse_config, content, expected_message):
    with pytest.raises(ConfigurationError, match=re.escape(expected_message)):
        parse_config(content)


@pytest.mark.parametrize(
    "content", [OSDP_SECTION + 'key = "8675309"', OSDP_SECTION + "key = 8675309", MQTT_SECTION + "password = 8675309"]
)
def test_load_config_error_omits_secret(parse_config, content):
    with pytest.raises(ConfigurationError) as exception_info:
        parse_config(content)
    assert "8675309" not in str(exception_info.value)


def test_check_configured_card_applies_osdp_format(parse_config, tmp_path):
    check_configured_card(tmp_path, 2**16)
    parse_config(OSDP_SECTION)
    check_configured_card(tmp_path, 2**16 - 1)
    with pytest.raises(InvalidInputError, match=r"\[0, 65535\]"):
        check_configured_card(tmp_path, 2**16)


TOML_VALUES = st.sampled_from(
    ["true", "0", "-1", "1e999", '""', '"a\\u0000"', "[]", "[1, 2]", "{a = 1}", "2030-01-01", "9" * 30]
)
ASSIGNMENTS = st.tuples(st.sampled_from(re.findall(r"(\w+) =", CONFIG_TEMPLATE)), TOML_VALUES).map(" = ".join)
SECTION_HEADERS = st.sampled_from([f"[{name}]" for name in Config.model_fields])


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(
    st.tuples(SECTION_HEADERS, ASSIGNMENTS, ASSIGNMENTS | st.text(max_size=8)).map("\n".join) | st.binary(max_size=20)
)
def test_load_config_returns_config_or_single_line_error(parse_config, content):
    try:
        assert isinstance(parse_config(content), Config)
    except ConfigurationError as error:
        assert len(str(error).splitlines()) == 1
