"""The Prometheus scrape target."""

from prometheus_client.parser import text_string_to_metric_families


def test_metrics_count_decisions(client):
    for name in ("Ada", "Grace", None):
        client.post("demo/present", json={"name": name}).raise_for_status()
    text = client.get("metrics").text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert [values["fvedge_decisions_total", reason] for reason in ("match", "unknown", "expired")] == [2, 1, 0]
    assert values["fvedge_decision_latency_seconds_count",] == 3
    assert values["fvedge_camera_up",] == 1
    assert "Ada" not in text


def test_metrics_accept_basic_authentication(anonymous_client, password):
    assert anonymous_client.get("metrics", auth=("auditor", password)).is_success
    assert anonymous_client.get("metrics", auth=("auditor", "wrong")).status_code == 401
    assert anonymous_client.get("people", auth=("auditor", password)).status_code == 401
