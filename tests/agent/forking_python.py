"""A `python` that starts in no time: a server has imported torch, and forks for each script.

Usage: forking_python.py SOCKET serves, and forking_python.py SOCKET SCRIPT [ARGUMENTS] runs one.
"""

import json
import os
import socket
import sys


def serve(address):
    import signal

    import torch._dynamo

    import gradaudit.loop.agent
    import gradaudit.startup.patches  # noqa: F401

    torch.set_num_threads(1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            run(connection)
        connection.close()


def run(connection):
    """As a new interpreter would, which ends when its client does."""
    import atexit
    import runpy
    import threading
    import traceback

    import numpy
    import torch

    from gradaudit.run_dir.launch import BOOT_FOLDER

    message, streams, _, _ = socket.recv_fds(connection, 1 << 20, 2)
    folder, env, sys.argv = json.loads(message)
    for number, stream in enumerate(streams, 1):
        os.dup2(stream, number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.path[0], status = folder, 0
    torch.seed(), numpy.random.seed()
    pid = os.getpid()
    threading.Thread(target=lambda: connection.recv(1) or os.kill(pid, 9), daemon=True).start()
    try:
        runpy.run_path(str(BOOT_FOLDER / "sitecustomize.py"), run_name="sitecustomize")
        main = sys.modules["__main__"] = type(sys)("__main__")
        main.__file__ = os.path.abspath(sys.argv[0])
        with open(main.__file__) as file:
            exec(compile(file.read(), main.__file__, "exec"), vars(main))
    except Exception as error:
        sys.last_value, status = error, 1
        traceback.print_exc()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    connection.send(bytes([status]))
    os._exit(status)


def ask(address, arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        message = json.dumps([os.getcwd(), dict(os.environ), arguments])
        socket.send_fds(connection, [message.encode()], [1, 2])
        sys.exit(next(iter(connection.recv(1)), 1))


if __name__ == "__main__":
    ask(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else serve(sys.argv[1])
