"""`nndriver serve --limit`."""

import json
from dataclasses import asdict

import pytest
from typer.testing import CliRunner

import nndriver
from nndriver.cli import app
from nndriver.cli.serve.limit_option import parse_limits
from nndriver.limits import Limits
from tests.support.models import negation, refused
from tests.support.service import running_service


def test_values():
    given = ["model_bytes=512MiB", "store_bytes=1000", "request_bytes=2MB", "run_seconds=0.5"]
    parsed = parse_limits([*given, "handles=3", "handles=7"])
    assert parsed == Limits(
        model_bytes=2**29, store_bytes=1000, request_bytes=2_000_000, run_seconds=0.5, handles=7
    )
    assert Limits(**json.loads(json.dumps(asdict(parsed), allow_nan=False))) == parsed
    assert parse_limits(None) == Limits()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("handles", "NAME=VALUE"),
        ("handels=3", "no such limit; there are model_bytes"),
        ("handles=-1", "whole number"),
        ("handles=1KiB", "whole number"),
        ("model_bytes=5 apples", "a size"),
        ("model_bytes=-1", "a size"),
        ("run_seconds=0", "above 0"),
        ("run_seconds=nan", "above 0"),
        ("run_seconds=soon", "above 0"),
        ("run_seconds=inf", "too large"),
    ],
)
def test_mistakes(given, message):
    with refused(f"--limit '{given}'.*{message}"):
        parse_limits([given])


def test_help_names_every_limit():
    text = CliRunner().invoke(app, ["serve", "--help"], env={"COLUMNS": "400"}).output
    assert all(f"{name}=" in text for name in asdict(Limits()))
    assert "model_bytes=64GiB" in text


def test_the_service_heeds_it():
    with (
        running_service("--compute", "reference", "--limit", "model_bytes=20") as (address, _),
        nndriver.connect(address, timeout=60) as device,
        refused("model_bytes=20", "RESOURCE_EXHAUSTED_PERSISTENT"),
    ):
        device.prepare(negation())
