"""Messages between the driver and a sandbox arrive whole, whether or not their form repeats."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nndriver.backend import messages
from nndriver_litert.channel import Channel
from tests.support.models import noise


@pytest.fixture
def sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


def keep_waiting():
    pass


def assert_arrive(sockets, sent):
    sender, receiver = (Channel(each, is_driver=True) for each in sockets)
    with ThreadPoolExecutor(1) as thread:
        sending = [thread.submit(sender.send, *each, keep_waiting) for each in sent]
        received = [receiver.receive(keep_waiting) for _ in sending]
    for (header, arrays), (wanted_header, wanted) in zip(received, sent, strict=True):
        assert header == wanted_header
        for array, expected in zip(arrays, wanted, strict=True):
            np.testing.assert_array_equal(array, expected, strict=True)


def varied(seed):
    large = noise((700, 500), seed=seed)  # More than a socket holds.
    return [np.array(seed), large.T, np.zeros((0, 3)), large > 0, large[::2, 1]]


def test_only_the_first_of_a_form_is_spelled_out(sockets, monkeypatch):
    spelled, send = [], messages.send
    monkeypatch.setattr(messages, "send", lambda *given: spelled.append(given[1]) or send(*given))
    assert_arrive(sockets, [({"number": seed % 2}, varied(seed)) for seed in range(6)])
    assert spelled == [{"number": 0}, {"number": 1}]


def test_more_forms_than_are_remembered(sockets):
    sizes = [size for most in range(0, 300, 3) for size in (most, most // 2, most + 1, 5, most + 2)]
    assert_arrive(sockets, [({}, [np.full(size, at)]) for at, size in enumerate(sizes)])


@pytest.mark.parametrize("arrays", [[], [np.array([b"a", b""], object)], [np.ones(1)] * 1500])
def test_unusual_arrays_twice(sockets, arrays):
    assert_arrive(sockets, [({}, arrays)] * 2)


def test_a_form_that_was_never_sent(sockets):
    sockets[0].send(b"\x85")
    with pytest.raises(ConnectionError):
        Channel(sockets[1], is_driver=True).receive(keep_waiting)


@pytest.mark.parametrize(("closes", "error"), [(True, EOFError), (False, TimeoutError)])
def test_a_peer_that_stops_within_a_message(sockets, closes, error):
    def give_up():
        raise TimeoutError

    sender, receiver = (Channel(each, is_driver=True) for each in sockets)
    sender.send({}, [np.ones(4)], give_up)
    receiver.receive(give_up)
    sockets[0].send(b"\x80half")
    if closes:
        sockets[0].close()
    with pytest.raises(error):
        receiver.receive(give_up)
