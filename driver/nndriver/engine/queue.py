"""The requests that wait for one device, and the order in which they go."""

from collections import deque
from collections.abc import Callable, Hashable
from itertools import islice
from operator import attrgetter

from nndriver.engine.request import Request

_Groups = dict[Hashable, deque[Request]]
"""One client's requests, oldest first, under what they have in common."""


_group_of = attrgetter("model", "priority", "is_batchable", "sequence")
"""If the first of a group cannot start, none can. So a search skips whole groups."""


def are_alike(*requests: Request) -> bool:
    return len({*map(_group_of, requests)}) == 1


def _urgency(request: Request) -> tuple[int, int]:
    return -request.priority, request.arrival_ns


class RequestQueue:
    """Clients take turns. Within one client, a higher priority goes first, and then the oldest.

    The scheduler's lock guards every change.
    """

    def __init__(self) -> None:
        self.clients: dict[Hashable, _Groups] = {}
        """The first has the next turn. It is empty when nothing waits."""

    def requests(self) -> list[Request]:
        groups = (group for client in self.clients.values() for group in client.values())
        return [request for group in groups for request in group]

    def length_of(self, client: Hashable) -> int:
        groups = self.clients.get(client)
        return sum(map(len, groups.values())) if groups else 0

    def count_like(self, request: Request) -> int:
        """How many could share a batch with this one."""
        key = _group_of(request)
        return sum(len(groups.get(key, ())) for groups in self.clients.values())

    def steps_of(self, model: object) -> list[Request]:
        """For each stream that waits for this model, its oldest request."""
        return [
            group[0]
            for groups in self.clients.values()
            for group in groups.values()
            if group and group[0].model is model and group[0].state
        ]

    def add(self, request: Request) -> None:
        groups = self.clients.setdefault(request.client, {})
        groups.setdefault(_group_of(request), deque()).append(request)

    def put_back(self, requests: list[Request]) -> None:
        """They were taken and did not run, so they go first."""
        for request in reversed(requests):
            groups = self.clients.setdefault(request.client, {})
            groups.setdefault(_group_of(request), deque()).appendleft(request)
        self.clients = {each.client: {} for each in requests} | self.clients

    def remove(self, request: Request) -> bool:
        """False if it was not waiting."""
        groups, key = self.clients.get(request.client, {}), _group_of(request)
        group = groups.get(key)
        if was_waiting := group is not None and request in group:
            groups[key].remove(request)
        if not group:
            groups.pop(key, None)
        if not groups:
            self.clients.pop(request.client, None)
        return was_waiting

    def peek(self, can_start: Callable[[Request], bool]) -> Request | None:
        """The most urgent request that can start."""
        blocked: _Groups = {}  # Many clients wait for the same model, which is asked about once.
        for groups in self.clients.values():
            if groups.keys() <= blocked.keys():
                continue
            if firsts := [group[0] for group in groups.values() if group and can_start(group[0])]:
                return min(firsts, key=_urgency)
            blocked |= {key: group for key, group in groups.items() if group}
        return None

    def take(self, like: Request, most: int) -> list[Request]:
        """Requests of its group, one from each client in turn."""
        key, clients, taken = _group_of(like), self.clients, list[Request]()
        turns = deque(islice((each for each, groups in clients.items() if groups.get(key)), most))
        while turns and len(taken) < most:
            groups = clients.pop(client := turns.popleft())
            group = groups[key]
            taken.append(group.popleft())
            if group:
                turns.append(client)
            else:
                del groups[key]
            if groups:
                clients[client] = groups
        return taken
