"""The chart's defaults, with the built-in engine and its real model."""

import os

import pytest


def test_the_default_chart_answers_about_a_picture(namespace):
    if not (engine := os.environ.get("TEST_ENGINE_IMAGE")):
        pytest.skip("needs ENGINE_IMAGE")
    values = {"images": {"router": os.environ["TEST_ROUTER_IMAGE"], "engine": engine}}
    if folder := os.environ.get("TEST_MODEL_PATH"):  # on the nodes, for a cluster with no hub
        values["poolDefaults"] = {
            "model": "/model",
            "volumes": [{"name": "model", "hostPath": {"path": folder}}],
            "volumeMounts": [{"name": "model", "mountPath": "/model", "readOnly": True}],
        }
    namespace.deploy(values)
    assert namespace.helm("test", "limpet", "--logs").count("went to limpet-engine-") == 2
