"""ANeuralNetworksMemoryDesc."""

from collections.abc import Hashable, Sequence

from nndriver.budget import OBJECT_BYTES
from nndriver.engine.buffers import Role, combined, shape_for_roles
from nndriver.errors import require
from nndriver.model.types import Shape
from nndriver.ndk_rules.builder import Builder
from nndriver.ndk_rules.operands import shape_of


class MemoryBuilder(Builder):
    """The roles and the shape of the buffers that are made from it."""

    def __init__(self, client: Hashable) -> None:
        super().__init__("memory descriptor", client)
        self.roles: dict[tuple[str, bool, int], Role] = {}
        self.shape: Shape | None = None

    def add_role(self, role: Role, frequency: float) -> None:
        self.check_open()
        require(role.key not in self.roles, "a role is repeated")
        require(0 < frequency <= 1, "a frequency must be above 0, at most 1")
        first = next(iter(self.roles.values()), role)
        shape = shape_for_roles(self.shape, [first, role])
        self._count(OBJECT_BYTES)
        self.shape, self.roles[role.key] = shape, role

    def set_dimensions(self, dimensions: Sequence[int]) -> None:
        self.check_open()
        self.shape = combined(self.shape, shape_of(dimensions))

    def finish(self) -> None:
        self.check_open()
        require(self.roles, "a memory descriptor needs a role")
        super().finish()
