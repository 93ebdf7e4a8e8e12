"""A TCP relay on loopback that counts, cuts, stalls and throttles."""

import contextlib
import socket
import threading
import time

UP, DOWN = "up", "down"


class Relay:
    def __init__(self, port):
        self.bytes = {UP: 0, DOWN: 0}
        self.connections = 0
        self.bytes_per_second = None
        self.refusing = False
        self.faults = 0
        """How many times a fault hit a live connection."""
        self._port = port
        self._links = []
        self._triggers = {}
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Both ends are told at once."""
        for link in self._take_links():
            link.close()

    def stall(self):
        """The connections that are open now go silent for ever, as when a NAT forgets them."""
        for link in self._take_links():
            link.dropping = {UP, DOWN}

    def drop(self, direction):
        for link in self._links:
            link.dropping = {direction}

    def after(self, direction, count, action):
        """Call `action` once when `count` bytes in all have gone that way."""
        self._triggers[direction] = count, action

    def close(self):
        self.refusing = True
        self.cut()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _take_links(self):
        links, self._links = [link for link in self._links if link.open], []
        self.faults += bool(links)
        return links

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    if self.refusing:
                        raise ConnectionRefusedError
                    link = Link(near, socket.create_connection(("127.0.0.1", self._port)))
                except OSError:
                    near.close()
                    continue
                self.connections += 1
                self._links.append(link)
                for direction in (UP, DOWN):
                    threading.Thread(target=self._pump, args=[link, direction], daemon=True).start()

    def _pump(self, link, direction):
        source, sink = link.sockets if direction == UP else reversed(link.sockets)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 14 if self.bytes_per_second else 1 << 16):
                if direction in link.dropping:
                    continue
                sink.sendall(data)
                self.bytes[direction] += len(data)
                count, action = self._triggers.get(direction, (None, None))
                if action and self.bytes[direction] >= count:
                    del self._triggers[direction]
                    action()
                if self.bytes_per_second:
                    time.sleep(len(data) / self.bytes_per_second)
        if direction in link.dropping:
            source.close()
        else:
            link.close()


class Link:
    def __init__(self, *sockets):
        self.sockets, self.open, self.dropping = sockets, True, set()
        for end in sockets:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self):
        self.open = False
        for end in self.sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
