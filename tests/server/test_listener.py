"""Two servers with one address, and the file that a killed one leaves."""

import socket
from types import SimpleNamespace

import pytest

from stepgraph.server.listener import bound_socket, listen


def address(**fields):
    return SimpleNamespace(**{"ssl_certfile": None, "uds": None, "host": "127.0.0.1"} | fields)


def test_of_two_servers_that_load_at_once_the_later_is_told_that_its_port_is_taken():
    with bound_socket(address(port=0)) as first:
        same = address(port=first.getsockname()[1])
        with bound_socket(same) as second:
            listen(first, same)
            with pytest.raises(ValueError, match=r"cannot listen on .* in use"):
                listen(second, same)


def test_only_a_dead_servers_socket_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path is short
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind("socket")
    (tmp_path / "notes").write_text("mine")
    with bound_socket(address(uds="socket")):
        for name in ("socket", "notes"):
            with pytest.raises(ValueError, match="in use"), bound_socket(address(uds=name)):
                pass
    assert (tmp_path / "notes").read_text() == "mine"
