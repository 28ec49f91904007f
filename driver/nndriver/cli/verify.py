"""`nndriver verify`."""

import typer

from nndriver.cli import common
from nndriver.errors import require


def verify(
    model: common.ModelPath,
    inputs: common.InputPaths = None,
    pixel_range: common.PixelRange = (0.0, 1.0),
    signature: common.Signature = None,
    half: common.Half = False,
    compute: common.Compute = None,
    as_json: common.AsJson = False,
) -> None:
    """Find where a backend departs from the reference, and a .tflite file's result from LiteRT."""
    from nndriver.backend.discovery import start_backends
    from nndriver.cli import files, verify_report
    from nndriver.compiler.executable import describe_model
    from nndriver.formats.model import Model, TfliteSource
    from nndriver.tools.verify import (
        Check,
        Verifier,
        compare_with_litert,
        telling_inputs,
    )

    loaded, backends = Model.load(model, signature=signature), start_backends(compute)
    is_tflite = isinstance(loaded.source, TfliteSource)
    require(
        is_tflite or list(backends) != ["reference"],
        "the reference is the judge: name another backend",
    )
    wanted, _ = describe_model(loaded)
    arrays = files.given_or_random(inputs, wanted, pixel_range)
    with common.working("Compiling"):
        judges = start_backends(["reference", "litert"])
        arrays = arrays if inputs else telling_inputs(loaded, judges, arrays)
        verifier = Verifier(loaded, backends, judges, arrays, half)
    checks: list[Check] = []
    for check in verifier.checks(common.tracked):
        checks.append(check)
        if not check.passed:
            break

    last, litert = checks[-1], None
    if last.passed and is_tflite:
        with common.working("Running LiteRT"):
            arrays = [each for each in verifier.inputs if each is not None]
            litert = compare_with_litert(loaded, arrays, verifier.outputs(), half)
    departure = verify_report.departure_from_litert(loaded, last, litert) if last.passed else last
    require(
        departure or not verifier.has_only_nan_outputs(),
        "every output is NaN on these inputs, which proves nothing; give others with --input",
    )
    if as_json:
        common.print_json(verify_report.report(loaded, checks, litert, departure))
    else:
        if last.passed:
            verify_report.print_agreement(checks)
        if litert:
            verify_report.print_comparison(litert)
        if departure:
            print(common.printable(verify_report.describe(loaded, departure)))
    if departure:
        raise typer.Exit(1)
