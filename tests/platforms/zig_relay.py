"""Stands in for Windows' zig, which cannot run under Wine, by passing its commands to Linux's.

zig 0.15 does not start, since Wine names open files unlike Windows (its bug 39569). Later releases
need a form of NtLockFile that Wine lacks. Under Wine, this file is `python -m ziglang`.
"""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from xmlrpc.client import ServerProxy
from xmlrpc.server import SimpleXMLRPCServer


def _compile(*words):
    folder, *arguments = (each.removeprefix("Z:").replace("\\", "/") for each in words)
    command = [sys.executable, "-m", "ziglang", *arguments]
    result = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True)
    return result.returncode, result.stderr


@contextmanager
def serving(zig, site):
    """Puts the stand-in package into `site`, and yields the variables that it needs."""
    (package := site / "ziglang").mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(__file__, package / "__main__.py")
    for name in ("lib", "LICENSE"):
        (package / name).symlink_to(zig / name)
    with SimpleXMLRPCServer(("127.0.0.1", 0), logRequests=False) as server:
        server.register_function(_compile, "compile")
        Thread(target=server.serve_forever).start()
        try:
            yield {"ZIG_RELAY": f"http://127.0.0.1:{server.server_address[1]}"}
        finally:
            server.shutdown()


if __name__ == "__main__":
    status, said = ServerProxy(os.environ["ZIG_RELAY"]).compile(str(Path.cwd()), *sys.argv[1:])
    sys.stderr.write(said)
    sys.exit(status)
