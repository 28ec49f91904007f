"""The vendor extension, reached through `extensionNameToPrefix`."""

import numpy as np
import pytest

from nndriver import hal
from tests.hal.cases import bytes_at, request_of
from tests.hal.driving import IA, prepare, status_of

NAME, PREFIX = "org.nndriver.extended", 0x7AAA


def dividing(*table):
    kind = PREFIX << 16 | hal.ExtensionOperandType.TENSOR_INT64
    given, result = hal.OperandLifeTime.SUBGRAPH_INPUT, hal.OperandLifeTime.SUBGRAPH_OUTPUT
    operands = [hal.Operand(kind, [2], lifetime=each) for each in (given, given, result)]
    operation = hal.Operation(PREFIX << 16 | hal.ExtensionOperationType.FLOOR_DIV, [0, 1], [2])
    prefixes = [hal.ExtensionNameAndPrefix(*each) for each in table]
    return hal.Model(
        hal.Subgraph(operands, [operation], [0, 1], [2]), extensionNameToPrefix=prefixes
    )


def test_its_operations_and_types_run_under_the_client_s_prefix(driver):
    (listed,) = driver.getSupportedExtensions()
    assert listed.name == NAME
    assert hal.ExtensionOperandTypeInformation(0, True, 8) in listed.operandTypes
    request = request_of([np.int64([2**40, -7]), np.int64([2, 2])], [16])
    prepare(driver, dividing(("com.example.other", 1), (NAME, PREFIX))).executeSynchronously(
        request
    )
    assert np.frombuffer(bytes_at(request, request.outputs[0]), np.int64).tolist() == [2**39, -4]


@pytest.mark.parametrize(
    "table",
    [
        [],
        [(NAME, PREFIX + 1)],
        [("com.example.other", PREFIX)],
        [(NAME, PREFIX), (NAME, 1)],
        [(NAME, PREFIX), ("com.example.other", PREFIX)],
        [(NAME, PREFIX), ("com.example.other", 0)],
        [(NAME, PREFIX), ("com.example.other", 2**15)],
    ],
)
def test_a_table_that_does_not_map_them_one_to_one_is_invalid(driver, table):
    assert status_of(driver.getSupportedOperations, dividing(*table)) is IA


def test_identifiers_are_distinct_and_stay_as_released():
    assert len(hal.ExtensionOperationType) == len(hal.ExtensionOperationType.__members__)
    assert hal.ExtensionOperationType.GELU == 21953
