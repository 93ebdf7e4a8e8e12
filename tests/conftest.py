import signal

import pytest

from lab import Lab
from peer import Peer
from relay import Relay

# A script's background job ignores Ctrl-C, and so would every process that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def second_lab(tmp_path):
    lab = Lab(tmp_path / "second")
    yield lab
    lab.close()


@pytest.fixture
def relay(lab):
    relay = Relay(lab.port)
    yield relay
    relay.close()


@pytest.fixture
def peer(lab):
    peers = []

    def connect(name, **settings):
        peers.append(Peer(lab.address, name, **settings))
        return peers[-1]

    yield connect
    for made in peers:
        made.close()
