"""The manifests against Kubernetes' schemas, and their worker run without a cluster."""

import tomllib

import kubernetes_validate
import pytest
import yaml

from tools.kafka.local import REPO
from tools.support.workers import Worker, new_prefix

MANIFESTS = {
    manifest["kind"]: manifest
    for file in sorted((REPO / "deploy/kubernetes").glob("*.yaml"))
    for manifest in yaml.safe_load_all(file.read_text())
}
POD = MANIFESTS["Deployment"]["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
SETTINGS = MANIFESTS["ConfigMap"]["data"]


@pytest.mark.parametrize("kind", ["ConfigMap", "Deployment", "Service", "PodDisruptionBudget"])
def test_a_manifest_fits_its_schema_and_a_misspelt_field_would_not(kind):
    kubernetes_validate.validate(MANIFESTS[kind], "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(MANIFESTS[kind] | {"metadata": {"nmae": "x"}}, "1.33", strict=True)


def test_the_manifests_agree_with_the_image():
    version = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["version"]
    assert CONTAINER["image"] == f"armstream:{version}"
    assert f"\nUSER {POD['securityContext']['runAsUser']}\n" in (REPO / "deploy/Dockerfile").read_text()
    assert [port["containerPort"] for port in CONTAINER["ports"]] == [int(SETTINGS["ARMSTREAM_PORT"])]
    assert POD["enableServiceLinks"] is False


def test_a_worker_with_these_settings_passes_its_probes_without_the_token(kafka):
    env = SETTINGS | {
        "ARMSTREAM_BROKER": kafka.address,
        "ARMSTREAM_HOST": "127.0.0.1",
        "ARMSTREAM_REPLICATION_FACTOR": "1",
        "ARMSTREAM_TOKEN": "from-the-secret",
        "ARMSTREAM_TOPIC_PREFIX": new_prefix(),
    }
    assert CONTAINER["args"] == ["worker"]
    with Worker(env=env) as worker:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert worker.request(CONTAINER[probe]["httpGet"]["path"])[0] == 200
        assert worker.request("/metrics")[0] == 401
        assert worker.stop() == 0
