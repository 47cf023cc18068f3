import asyncio
import shutil
import subprocess
import tempfile
from pathlib import Path

import nats

from tests.support.programs import require_program
from tests.support.waiting import free_port, wait_until


class NatsServer:
    """A throwaway nats-server with JetStream, on loopback. `arguments` go on its command line."""

    def __init__(self, *arguments):
        self.program = require_program("nats-server", "/usr/sbin")
        self.arguments = arguments
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="amends-nats-"))
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def start(self):
        command = [self.program, "-a", "127.0.0.1", "-p", str(self.port), "-js", "-sd", "data"]
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                [*command, *self.arguments], cwd=self.folder, stderr=log
            )
        wait_until(self._is_ready, "nats-server to start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def lose_data(self):
        shutil.rmtree(self.folder / "data")

    def publish(self, subject, body, headers=None):
        self._call(lambda jetstream: jetstream.publish(subject, body, headers=headers))

    def messages(self, stream):
        """All that a stream holds, each with `subject`, `headers` and `data`."""

        async def read(jetstream):
            try:
                state = (await jetstream.stream_info(stream)).state
            except nats.js.errors.NotFoundError:
                return []
            numbers = range(state.first_seq, state.first_seq + state.messages)
            return [await jetstream.get_msg(stream, number) for number in numbers]

        return self._call(read)

    def _call(self, function):
        async def call():
            connection = await nats.connect(self.url)
            try:
                return await function(connection.jetstream())
            finally:
                await connection.close()

        return asyncio.run(call())

    def _is_ready(self):
        log = (self.folder / "log").read_text()
        if self.process.poll() is not None:
            raise RuntimeError(log[-2000:])
        return "Server is ready" in log
