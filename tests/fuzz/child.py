"""Runs cases under a cap on memory, and reports each on a descriptor as a line of JSON."""

import faulthandler
import json
import os
import re
import resource
import sys
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from random import Random

from nndriver import DriverError, ErrorStatus, limits
from tests.fuzz import delegate, fronts, models, ndk, requests
from tests.fuzz.harness import WHERE_SIGNAL

BUDGET_BYTES, CAP_BYTES = 2**29, 2**31
OPERATIONS = 2000  # An unrolled layer of 10,000 is only slow, but could pass for a hang.
KINDS = (
    *[models.tflite_fields] * 4,
    *[models.tflite_walk] * 3,
    *[models.tflite_bytes] * 2,
    *[models.wire_fields] * 2,
    *[models.wire_walk] * 2,
    models.wire_bytes,
    models.json_fields,
    models.json_text,
    *[requests.driver_request] * 3,
    requests.inference_request,
    *[fronts.http_request] * 2,
    fronts.frigate_message,
    fronts.frigate_outputs,
    delegate.delegate_graph,
    ndk.ndk_calls,
)
# A library's exception in place of a cause, or an allocation that no limit had stopped.
LEAKED = re.compile(r"(^|: )(\w*(Error|Exception)|error|StopIteration|out of memory): ")


@dataclass
class Case:
    folder: Path
    seed: str = ""
    stage: str = "mutation"


def run(kind, random, case):
    """Gives (outcome, the report of a fault or "")."""
    try:
        kind(random, case)
    except requests.Undecodable:
        return "no message", ""
    except Exception as error:
        is_clear = isinstance(error, DriverError) and not (
            error.status is not ErrorStatus.INVALID_ARGUMENT and LEAKED.search(error.message)
        )
        if is_clear and case.stage != "mutation":
            return f"refused at {case.stage}", ""
        trace = "".join(traceback.format_exception(error))
        return "FAULT: unclear error", f"{case.seed!r} at {case.stage}\n{trace}"
    return "result", ""


def main(descriptor, folder, first, end, seed, only):
    kinds = [each for each in KINDS if only in each.__name__]
    faulthandler.enable()
    faulthandler.register(WHERE_SIGNAL)
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["NNDRIVER_CACHE_DIR"] = ""
    with (
        limits.applied(limits.Limits(memory_bytes=BUDGET_BYTES, operations=OPERATIONS)),
        os.fdopen(int(descriptor), "w", 1) as reports,
    ):
        for number in range(int(first), int(end)):
            kind, random = kinds[number % len(kinds)], Random(f"{seed}:{number}")
            print(json.dumps([kind.__name__]), file=reports)
            print(json.dumps(run(kind, random, Case(Path(folder)))), file=reports)
    os._exit(0)  # The service's threads would otherwise keep the process.


if __name__ == "__main__":
    main(*sys.argv[1:])
