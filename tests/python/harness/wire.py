"""HTTP over a bare socket, for tests that must control every byte and the moment of leaving."""

import http.client
import json
import socket
from urllib.parse import urlsplit

from .tiny import CONTEXT

TIMEOUT = 60
SHORT = {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True, "temperature": 0}
ENDLESS = SHORT | {"n": 2048, "max_tokens": CONTEXT - 3}  # Far more work than TIMEOUT allows.


def connect(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), TIMEOUT)


def head(*fields, line="POST /v1/completions HTTP/1.1"):
    return "\r\n".join([line, "Host: localhost", *fields, "", ""]).encode()


def request(body, *fields, **line):
    data = json.dumps(body).encode()
    return head(f"Content-Length: {len(data)}", *fields, **line) + data


def receive(connection, method="POST"):
    with http.client.HTTPResponse(connection, method=method) as response:
        response.begin()
        return response.status, response.read()


def ask(server, data):
    with connect(server) as connection:
        connection.sendall(data)
        return receive(connection)


def begin_stream(server, body):
    """A connection whose stream has begun, with nothing of it read."""
    connection = connect(server)
    connection.sendall(request(body | {"stream": True}))
    assert connection.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL) == b"HTTP/1.1 200"
    return connection
