"""Stands between ssh and its server, as `link_relay.py HOST PORT FILE`. It delays, counts and cuts the link.

FILE holds the delay of each direction in seconds, and the bytes after which the link breaks in that direction.
"""

import json
import os
import queue
import socket
import sys
import threading
import time


def carry(direction, read, write):
    waiting = queue.Queue()

    def deliver():
        while True:
            due, block = waiting.get()
            time.sleep(max(0, due - time.monotonic()))
            if not block:
                os._exit(0)
            write(block)

    threading.Thread(target=deliver).start()
    left, rules = None, {}
    while block := read():
        with open(sys.argv[3]) as file:
            if rules != (rules := json.load(file)):
                left = rules.get(direction)
        if left is not None and (left := left - len(block)) < 0:
            break
        with open(f"{sys.argv[3]}.{direction}", "a") as count:
            count.write(f"{len(block)}\n")
        waiting.put((time.monotonic() + rules.get("delay", 0), block))
    waiting.put((0, b""))


def write_out(block):
    sys.stdout.buffer.write(block)
    sys.stdout.buffer.flush()


server = socket.create_connection((sys.argv[1], int(sys.argv[2])))
server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
threading.Thread(target=carry, args=("up", lambda: os.read(0, 2**16), server.sendall)).start()
carry("down", lambda: server.recv(2**16), write_out)
