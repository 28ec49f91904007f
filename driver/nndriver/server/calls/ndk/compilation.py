"""A compilation of the NDK, as a session holds it."""

from collections.abc import Sequence

from nndriver.engine.buffers import Role
from nndriver.errors import require
from nndriver.ndk_rules.compilation import CompilationBuilder, check_device_list
from nndriver.ndk_rules.model import ModelBuilder
from nndriver.server.calls.execution import ClientModel
from nndriver.server.calls.sessions import Session
from nndriver.v1 import ndk_pb2 as ndk


class Compilation(CompilationBuilder):
    """It has its model until it is finished, and then the handle of the prepared model."""

    def __init__(self, model: ModelBuilder, devices: ndk.NdkDevices | None) -> None:
        super().__init__(model, None if devices is None else checked_devices(devices))
        self.model: ModelBuilder | None = model
        self.prepared = ""

    def role(self, session: Session, position: ndk.NdkPosition) -> Role:
        executable = session.find(self.prepared, ClientModel).model.executable
        return Role(self.prepared, executable, position.is_input, position.index)


def checked_devices(devices: ndk.NdkDevices) -> Sequence[int]:
    require(not any(devices.numbers), "a device is not from ANeuralNetworks_getDevice")
    check_device_list(devices.numbers)
    return devices.numbers
