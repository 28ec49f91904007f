"""Results as counts, JSON and JUnit XML."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any
from xml.etree import ElementTree

from nndriver.interface import Capabilities
from nndriver.tools.conformance.runs import Outcome, Result
from nndriver.tools.conformance.variants import Run

FORMAT_VERSION = 1

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Report:
    """The results of a conformance run on one device."""

    capabilities: Capabilities
    results: Sequence[Result]
    """Those of one spec are next to each other."""
    strict: bool
    """Whether a declined run counts as a failure."""

    def is_failure(self, result: Result) -> bool:
        return result.outcome is Outcome.FAILED or (
            self.strict and result.outcome is Outcome.DECLINED
        )

    @property
    def passed(self) -> bool:
        return not any(map(self.is_failure, self.results))

    def counts(self) -> dict[Run, dict[Outcome, int]]:
        tally = Counter((each.run, each.outcome) for each in self.results)
        table = {run: {outcome: tally[run, outcome] for outcome in Outcome} for run in Run}
        return {run: row for run, row in table.items() if any(row.values())}

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "passed": self.passed,
            "version": self.capabilities.version,
            "backends": {each.name: each.device for each in self.capabilities.backends},
            "counts": self.counts(),
            "results": [asdict(each) for each in self.results],
        }

    def to_junit(self) -> str:
        root = ElementTree.Element("testsuites", self._totals(self.results), name="conformance")
        for spec, members in groupby(self.results, lambda each: each.spec):
            results = list(members)
            suite = ElementTree.SubElement(root, "testsuite", self._totals(results), name=spec)
            for result in results:
                name, seconds = f"{result.case}[{result.run}]", f"{result.seconds:.3f}"
                test = ElementTree.SubElement(
                    suite, "testcase", classname=spec, name=name, time=seconds
                )
                if result.outcome is not Outcome.PASSED:
                    tag = "failure" if self.is_failure(result) else "skipped"
                    ElementTree.SubElement(test, tag, message=f"{result.outcome}: {result.reason}")
        ElementTree.indent(root)
        return _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode"))

    def _totals(self, results: Sequence[Result]) -> dict[str, str]:
        failures = sum(map(self.is_failure, results))
        return {
            "tests": str(len(results)),
            "failures": str(failures),
            "skipped": str(sum(each.outcome is not Outcome.PASSED for each in results) - failures),
            "time": f"{sum(each.seconds for each in results):.3f}",
        }
