"""Firefox, driven through Marionette. Playwright drives only a build of its own."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager


@contextmanager
def firefox(program, profile):
    """Yield `send(command, **parameters)`, for the WebDriver commands of a headless Firefox."""
    (profile / "user.js").write_text('user_pref("marionette.port", 0);')
    arguments = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as running:
        try:
            address = ("127.0.0.1", _port(profile, running))
            with socket.create_connection(address, 120) as link, link.makefile("rb") as answers:

                def send(command, **parameters):
                    request = json.dumps([0, 0, f"WebDriver:{command}", parameters]).encode()
                    link.sendall(b"%d:%s" % (len(request), request))
                    _, _, error, result = _receive(answers)
                    assert error is None, error
                    return result and result.get("value")

                _receive(answers)
                send("NewSession")
                yield send
        finally:
            running.terminate()


def _port(profile, running):
    announced = profile / "MarionetteActivePort"
    for _ in range(1200):
        assert running.poll() is None, "Firefox ended before it could be driven"
        if announced.exists() and (port := announced.read_text()):
            return int(port)
        time.sleep(0.1)
    raise TimeoutError("Firefox did not start")


def _receive(answers):
    length = b"".join(iter(lambda: answers.read(1) or b":", b":"))
    return json.loads(answers.read(int(length)))
