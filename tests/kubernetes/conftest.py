import os
import secrets
import subprocess

import pytest

from tests.kubernetes.cluster import Namespace


@pytest.fixture(scope="session")
def context():
    """These tests make and delete things, so they never guess at a cluster."""
    if not (given := os.environ.get("TEST_CONTEXT")):
        pytest.exit("Name the cluster to test in: make test-kubernetes CONTEXT=...", 2)
    asked = subprocess.run(["kubectl", "config", "current-context"], capture_output=True, text=True)
    if given != asked.stdout.strip():
        pytest.exit(f"CONTEXT is {given}, but kubectl points at {asked.stdout.strip()!r}.", 2)
    if not os.environ.get("TEST_ROUTER_IMAGE"):
        pytest.exit("Name an image of the router that the cluster can get: ROUTER_IMAGE=...", 2)
    return given


@pytest.fixture(scope="module")
def namespace(context):
    namespace = Namespace(context, f"limpet-test-{secrets.token_hex(4)}")
    namespace.kubectl("create", "namespace", namespace.name)
    try:
        yield namespace
    finally:
        namespace.kubectl("delete", "namespace", namespace.name)
