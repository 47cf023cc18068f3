import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.demo.running import Demo
from tests.support.programs import require_program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
EXTRAS_MODULES = ["psycopg", "pymysql", "nats", "starlette", "uvicorn", "jinja2"]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def uv():
    return require_program("uv", str(Path(sys.executable).parent))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the checkout as it is now, uncommitted changes included."""
    git = require_program("git")
    copy = tmp_path_factory.mktemp("repository")
    names = run(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(git, "init", cwd=copy)
    run(git, "add", ".", cwd=copy)
    run(git, *author, "commit", "--no-gpg-sign", "--message=Copy", cwd=copy)
    return copy


@pytest.fixture(params=["wheel", "git"])
def requirement(request, uv, repository, tmp_path):
    if request.param == "git":
        return f"git+{repository.as_uri()}"
    # This builds the sdist, and the wheel from that.
    run(uv, "build", "--python", sys.executable, "--out-dir", tmp_path / "dist", cwd=repository)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    return wheel


def test_the_demo_works_from_an_install_with_no_extras(uv, requirement, tmp_path):
    venv = tmp_path / "venv"
    python = venv / "bin" / "python"
    run(uv, "venv", "--python", sys.executable, venv, cwd=tmp_path)
    run(uv, "pip", "install", "--python", python, requirement, cwd=tmp_path)

    (packages,) = venv.glob("lib/python*/site-packages")
    assert (packages / "amends" / "py.typed").exists()
    assert [name for name in EXTRAS_MODULES if (packages / name).exists()] == []

    # Without bytecode, each of the demo's processes would compile the libraries anew.
    env = {"PYTHONDONTWRITEBYTECODE": ""}
    with Demo(tmp_path, env=env, program=venv / "bin" / "amends") as demo:
        assert demo.wait() == 0, demo.output
        assert demo.processes() == []
    assert "Money and stock add up." in demo.output
