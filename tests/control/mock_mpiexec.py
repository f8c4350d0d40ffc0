"""Usage: mock_mpiexec.py hydra|gforker|port RANKS COMMAND...

Starts ranks with the variables of one of MPICH's launchers, and serves version 1 of PMI's wire
protocol. It fails if a rank breaks the protocol, or uses it and does not finalize.
"""

import os
import socket
import subprocess
import sys
import threading

LONGEST_VALUE = 256

style, ranks, command = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
store: dict[str, str] = {}
visible: dict[str, str] = {}  # As in Hydra, a value shows only after a barrier.
barrier = threading.Barrier(ranks, lambda: visible.update(store))
unfinalized: set[socket.socket] = set()


def answer(request: dict[str, str], connection: socket.socket) -> str:
    name = request["cmd"]
    if name == "initack":
        return f"initack\ncmd=set size={ranks}\ncmd=set rank={request['pmiid']}\ncmd=set debug=0"
    if name == "init":
        unfinalized.add(connection)
        return "response_to_init pmi_version=1 pmi_subversion=1 rc=0"
    assert connection in unfinalized and request.get("kvsname", "kvs_7") == "kvs_7", request
    if name == "get_my_kvsname":
        return "my_kvsname kvsname=kvs_7"
    if name == "put":
        if request["key"] in store or len(request["value"]) >= LONGEST_VALUE:
            return "put_result rc=-1 msg=refused"
        store[request["key"]] = request["value"]
        return "put_result rc=0 msg=success"
    if name == "get":
        value = visible.get(request["key"])
        return f"get_result rc=0 value={value}" if value else "get_result rc=-1 value=unknown"
    if name == "barrier_in":
        barrier.wait()
        return "barrier_out"
    assert name == "finalize", request
    unfinalized.remove(connection)
    return "finalize_ack"


def serve(connection: socket.socket) -> None:
    with connection:
        for line in connection.makefile():
            request = dict(field.split("=", 1) for field in line.split())
            connection.sendall(f"cmd={answer(request, connection)}\n".encode())
            if request["cmd"] == "finalize" and style != "gforker":
                return


def accept(listener: socket.socket) -> None:
    while True:
        threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()


def start(rank: int, port: int) -> subprocess.Popen[bytes]:
    variables = {} if style == "gforker" else {"MPI_LOCALNRANKS": str(ranks)}
    if style == "port":
        variables |= {"PMI_ID": str(rank), "PMI_PORT": f"127.0.0.1:{port}"}
        return subprocess.Popen(command, env=os.environ | variables)
    ours, theirs = socket.socketpair()
    threading.Thread(target=serve, args=[ours], daemon=True).start()
    with theirs:
        variables |= {"PMI_RANK": str(rank), "PMI_SIZE": str(ranks), "PMI_FD": str(theirs.fileno())}
        return subprocess.Popen(command, env=os.environ | variables, pass_fds=[theirs.fileno()])


server = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=accept, args=[server], daemon=True).start()
processes = [start(rank, server.getsockname()[1]) for rank in range(ranks)]
statuses = [process.wait() for process in processes]
sys.exit("a rank did not finalize" if unfinalized else int(any(statuses)))
