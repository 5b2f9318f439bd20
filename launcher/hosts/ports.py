"""The rendezvous port."""

import socket

from launcher.problems import Problem, Refusal


def reserve_port(port: int = 0) -> socket.socket:
    """Binds without listening. While the socket is open the system gives the port to nobody else, yet the job's
    own server, which also sets SO_REUSEADDR, can listen on it. So two jobs started together never collide.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        holder.bind(("", port))
    except OSError as error:
        holder.close()
        if not port:
            raise
        with reserve_port() as free:
            message = f"Port {port} cannot be used: {error.strerror}. Without --port, a free one is chosen."
            raise Refusal(Problem(message, ({"port": free.getsockname()[1]},))) from None
    return holder
